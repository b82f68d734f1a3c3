// A plugin with a new op, its gradient, its CPU kernels and a layer for job files:
//
//   y = x * sigmoid(beta * x), where beta is one number that training learns.
//
// docs/dev/plugins.md has the commands that build it and train job.yaml with it.

#include <cmath>

#include "lockstep/plugin.h"

namespace {

using lockstep::Specs;

// The ops: what is true on every device. `x` has any shape, and `beta` is [1].
//
//   swish            x, beta -> y
//   swish_grad       x, beta, dy -> dx
//   swish_grad_beta  x, beta, dy -> dbeta

// The output is shaped like input `like`.
auto Infer(size_t operands, size_t like) {
  return [=](const Specs& in, const lockstep::Attrs&) -> absl::StatusOr<Specs> {
    constexpr auto kF32 = lockstep::DType::kF32;
    if (in.size() != operands || in[0].dtype != kF32 || in[1] != lockstep::TensorSpec{kF32, {1}} ||
        (operands == 3 && in[2] != in[0])) {
      return lockstep::Invalid("swish takes float32 values and one float32 beta");
    }
    return Specs{in[like]};
  };
}

// A gradient is more nodes in the graph. Those that nothing needs are never run.
absl::Status SwishGradient(lockstep::Backward& node) {
  const std::vector operands = {node.input(0), node.input(1), node.output_gradient()};
  LS_TRY(node.Derive(0, "swish_grad", operands));
  return node.Derive(1, "swish_grad_beta", operands);
}

// The kernels: the ops on one kind of device.

float Sigmoid(float z) { return 1 / (1 + std::exp(-z)); }

void Swish(const lockstep::KernelArgs& args, int64_t count) {
  const float* x = args.in(0);
  const float beta = *args.in(1);
  for (int64_t i = 0; i < count; ++i) args.out(0)[i] = x[i] * Sigmoid(beta * x[i]);
}

void SwishGrad(const lockstep::KernelArgs& args, int64_t count) {
  const float* x = args.in(0);
  const float beta = *args.in(1);
  for (int64_t i = 0; i < count; ++i) {
    const float gate = Sigmoid(beta * x[i]);
    args.out(0)[i] = args.in(2)[i] * (gate + beta * x[i] * gate * (1 - gate));
  }
}

// A sum, not a mean: Lockstep adds up the micro-batches and the ranks, and then divides once.
void SwishGradBeta(const lockstep::KernelArgs& args, int64_t count) {
  const float* x = args.in(0);
  const float beta = *args.in(1);
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float gate = Sigmoid(beta * x[i]);
    sum += args.in(2)[i] * x[i] * x[i] * gate * (1 - gate);
  }
  *args.out(0) = static_cast<float>(sum);
}

using Loop = void (*)(const lockstep::KernelArgs&, int64_t count);

class LoopKernel : public lockstep::Kernel {
 public:
  LoopKernel(Loop loop, int64_t count) : loop_(loop), count_(count) {}

  // The CPU computes inside this call. A GPU's kernel would queue its work on args.stream.
  absl::Status Run(const lockstep::KernelArgs& args) override {
    loop_(args, count_);
    return absl::OkStatus();
  }

 private:
  Loop loop_;
  int64_t count_;
};

void AddOp(lockstep::Registry& registry, const char* name, lockstep::OpDef op, Loop loop) {
  registry.Add(name, std::move(op));
  registry.Add(lockstep::KernelName(name, "cpu"),
               lockstep::KernelDef{[loop](const lockstep::KernelSetup& setup) {
                 return std::make_unique<LoopKernel>(loop, setup.inputs[0].elements());
               }});
}

// The layer: what a job file names.

absl::StatusOr<lockstep::Activation> BuildSwish(lockstep::LayerContext& layer) {
  LS_TRY_ASSIGN(const lockstep::ValueId beta,
                layer.AddParameter("beta", {1}, {.scale = layer.attrs().GetFloat("init")}));
  lockstep::Activation output = layer.input();  // An elementwise op keeps its input's layout.
  LS_TRY_ASSIGN(output.value, layer.graph().Apply("swish", {output.value, beta}));
  return output;
}

}  // namespace

LOCKSTEP_PLUGIN(registry) {
  AddOp(registry, "swish", {.infer = Infer(2, /*like=*/0), .gradient = SwishGradient}, Swish);
  AddOp(registry, "swish_grad", {.infer = Infer(3, /*like=*/0)}, SwishGrad);
  AddOp(registry, "swish_grad_beta", {.infer = Infer(3, /*like=*/1)}, SwishGradBeta);

  const lockstep::Param init = {.name = "init",
                                .type = lockstep::ParamType::kFloat,
                                .default_value = 1.0,
                                .bounds = lockstep::kPositive};
  registry.Add("swish", lockstep::LayerDef{.params = {init}, .build = BuildSwish});
  return absl::OkStatus();
}
