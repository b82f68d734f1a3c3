#include "core/graph/program.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "core/device/timing.h"
#include "core/graph/lower.h"

namespace lockstep {
namespace {

class CopyKernel : public Kernel {
 public:
  explicit CopyKernel(size_t bytes) : bytes_(bytes) {}

  absl::Status Run(const KernelArgs& args) override {
    return args.stream.Copy(args.outputs[0], args.inputs[0], bytes_);
  }

 private:
  size_t bytes_;
};

absl::StatusOr<KernelDef> FindKernel(const Graph& graph, const Node& node, const Device& device) {
  if (node.def->is_exchange) {
    return KernelDef{[](const KernelSetup& setup) {
                       return std::make_unique<CopyKernel>(setup.inputs[0].bytes());
                     },
                     /*repeats_bits=*/true};
  }
  const auto def = graph.registry().Find<KernelDef>(KernelName(node.op, device.info().kind));
  if (!def.ok()) return absl::UnimplementedError("no kernel for device " + device.info().kind);
  return **def;
}

Timeline::Label LabelOf(const Graph& graph, const Node& node) {
  const Specs inputs = graph.SpecsOf(node.inputs);
  const Specs outputs = graph.SpecsOf(node.outputs);
  const auto shapes = [](const Specs& specs) {
    return absl::StrJoin(specs, " ", [](std::string* text, const TensorSpec& spec) {
      absl::StrAppend(text, spec.dtype == DType::kBF16 ? "bf16" : "", FormatShape(spec.shape));
    });
  };
  return {Timeline::Kind::kOp, node.op, shapes(inputs) + " -> " + shapes(outputs),
          node.def->flops ? node.def->flops(inputs, outputs, node.attrs) : 0};
}

}  // namespace

absl::StatusOr<Program> Program::Compile(const Graph& source, Device& device, Timeline* timeline) {
  const Graph graph = Lower(source, device.info().kind);
  const MemoryPlan plan = PlanMemory(graph);
  Program program;
  program.timeline_ = timeline;
  size_t scratch_bytes = 0;
  for (const int index : plan.nodes) {
    const Node& node = graph.nodes()[index];
    Step step = {.op = node.op, .num_inputs = node.inputs.size()};
    if (node.def->is_exchange) step.exchanged = graph.spec(node.inputs[0]).elements();
    if (timeline != nullptr) step.label = timeline->Name(LabelOf(graph, node));
    LS_TRY_ASSIGN(const KernelDef def, At(step.op, FindKernel(graph, node, device)));
    LS_TRY_ASSIGN(step.kernel, At(step.op, def.prepare({device, graph.SpecsOf(node.inputs),
                                                        graph.SpecsOf(node.outputs), node.attrs,
                                                        &graph.registry()})));
    program.repeats_bits_ &= def.repeats_bits;
    scratch_bytes = std::max(scratch_bytes, step.kernel->scratch_bytes());
    for (const auto* values : {&node.inputs, &node.outputs}) {
      for (const ValueId value : *values) {
        step.operands.push_back(plan.locations[value]);
        step.dtypes.push_back(graph.spec(value).dtype);
        program.TouchPort(plan.locations[value], graph.spec(value).bytes());
      }
    }
    program.steps_.push_back(std::move(step));
  }
  for (const auto& [target, source, bytes] : plan.copies) {
    program.steps_.push_back({"copy", std::make_unique<CopyKernel>(bytes), {source, target}, 1});
    if (timeline != nullptr)
      program.steps_.back().label = timeline->Name({Timeline::Kind::kOp, "copy"});
    program.TouchPort(source, bytes);
    program.TouchPort(target, bytes);
  }
  for (const Step& step : program.steps_) {
    program.addresses_.resize(std::max(program.addresses_.size(), step.operands.size()));
  }
  program.FindPortUses();
  program.scratch_offset_ = plan.workspace_bytes;
  program.workspace_bytes_ = plan.workspace_bytes + scratch_bytes;
  return program;
}

bool Program::draws_own_masks() const {
  return std::ranges::any_of(steps_,
                             [](const Step& step) { return step.kernel->draws_own_masks(); });
}

std::vector<std::string> Program::fallbacks() const {
  std::vector<std::string> all;
  for (const Step& step : steps_) {
    for (std::string& fallback : step.kernel->fallbacks())
      if (std::ranges::find(all, fallback) == all.end()) all.push_back(std::move(fallback));
  }
  return all;
}

void Program::TouchPort(Location location, size_t bytes) {
  if (location.port == kWorkspacePort) return;
  port_bytes_.resize(std::max<size_t>(port_bytes_.size(), location.port + 1));
  port_bytes_[location.port] = std::max(port_bytes_[location.port], location.offset + bytes);
}

void Program::FindPortUses() {
  std::map<int, Step*> last_user;
  for (Step& step : steps_) {
    for (const Location& operand : step.operands) {
      if (operand.port == kWorkspacePort) continue;
      if (!last_user.contains(operand.port)) step.first_uses.push_back(operand.port);
      last_user[operand.port] = &step;
    }
  }
  for (const auto& [port, step] : last_user) step->last_uses.push_back(port);
}

absl::Status Program::RunStep(const Step& step, Stream& stream, void* workspace,
                              absl::FunctionRef<void*(int port)> address_of) {
  std::ranges::transform(step.operands, addresses_.begin(), [&](const Location& operand) {
    void* const start = operand.port == kWorkspacePort ? workspace : address_of(operand.port);
    return static_cast<char*>(start) + operand.offset;
  });
  const std::span<void* const> addresses(addresses_.data(), step.operands.size());
  return EnqueueTimed(stream, timeline_, step.label, [&] {
    return step.kernel->Run({stream, addresses.first(step.num_inputs),
                             addresses.subspan(step.num_inputs),
                             static_cast<char*>(workspace) + scratch_offset_, step.dtypes});
  });
}

absl::Status Program::RunAt(Stream& stream, void* workspace, std::span<void* const> ports) {
  CHECK_GE(ports.size(), port_bytes_.size());
  for (const Step& step : steps_) {
    CHECK_EQ(step.exchanged, 0);
    LS_TRY(At(step.op, RunStep(step, stream, workspace, [&](int port) { return ports[port]; })));
  }
  return absl::OkStatus();
}

absl::Status Program::Run(Stream& stream, const Buffer& workspace, std::span<Region* const> ports) {
  const auto nothing = [](int) { return absl::OkStatus(); };
  return Run(stream, workspace, ports, nothing, nothing,
             [](double*, int64_t) { return absl::OkStatus(); });
}

absl::Status Program::Run(Stream& stream, const Buffer& workspace, std::span<Region* const> ports,
                          PortHook port_needed, PortHook port_done, Exchange exchange) {
  CHECK(workspace.size() >= workspace_bytes_ && ports.size() >= port_bytes_.size());
  for (const Step& step : steps_) {
    for (const int port : step.first_uses) {
      CHECK(ports[port] != nullptr && ports[port]->size() >= port_bytes_[port]) << "port " << port;
      LS_TRY(port_needed(port));
      LS_TRY(ports[port]->BeginUse(stream));
    }
    LS_TRY(At(step.op, RunStep(step, stream, workspace.data(),
                               [&](int port) -> void* { return ports[port]->data(); })));
    if (step.exchanged > 0)
      LS_TRY(exchange(static_cast<double*>(addresses_[step.num_inputs]), step.exchanged));
    for (const int port : step.last_uses) {
      LS_TRY(ports[port]->EndUse(stream));
      LS_TRY(port_done(port));
    }
  }
  return absl::OkStatus();
}

std::vector<int64_t> ExchangeSizes(const Graph& graph) {
  std::vector<int64_t> sizes;
  for (const int index : graph.LiveNodes()) {
    const Node& node = graph.nodes()[index];
    if (node.def->is_exchange) sizes.push_back(graph.spec(node.inputs[0]).elements());
  }
  return sizes;
}

}  // namespace lockstep
