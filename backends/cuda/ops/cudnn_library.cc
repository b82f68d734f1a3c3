// Only this file includes cudnn-frontend, because its headers take long to compile.

#include "backends/cuda/ops/cudnn_library.h"

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <cmath>
#include <filesystem>
#include <functional>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "backends/cuda/device/gpu.h"

namespace lockstep::cuda {
namespace {

namespace fe = cudnn_frontend;
using Dims = std::vector<int64_t>;
using Graph = fe::graph::Graph;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// The front end's messages run over several lines, and some list every engine that was tried.
absl::Status CudnnError(absl::StatusCode code, std::string_view message) {
  constexpr size_t kLongest = 600;
  std::string line =
      absl::StrJoin(absl::StrSplit(message, absl::ByAnyChar(" \n\t"), absl::SkipEmpty()), " ");
  if (line.size() > kLongest)
    line = absl::StrCat(line.substr(0, kLongest / 2), " ... ",
                        line.substr(line.size() - kLongest / 2));
  if (absl::StrContains(message, "ALLOCATION_FAILED")) return OutOfDeviceMemory("cuDNN: " + line);
  return {code, "cuDNN: " + line};
}

absl::Status CheckCudnn(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  return CudnnError(
      absl::StatusCode::kInternal,
      absl::StrCat(cudnnGetErrorString(status), " ", fe::detail::get_last_error_string_()));
}

// The front end returns most errors, and throws the others.
template <typename Call>
absl::Status TryFrontend(absl::StatusCode code, Call call) {
  try {
    fe::error_t error = call();
    return error.is_good() ? absl::OkStatus() : CudnnError(code, error.get_message());
  } catch (const std::exception& exception) {
    return CudnnError(code, exception.what());
  }
}

int64_t IdOf(size_t operand) { return static_cast<int64_t>(operand) + 1; }

namespace modifiers = fe::graph::attn::score_modifiers;

// Masks each key's scores for the queries whose position does not compare so with its bound.
Tensor KeepQueries(Graph& graph, const Tensor& scores, fe::PointwiseMode_t comparison,
                   const Tensor& bounds) {
  const auto formula = [](fe::PointwiseMode_t mode, fe::DataType_t type) {
    return fe::graph::Pointwise_attributes().set_mode(mode).set_compute_data_type(type);
  };
  const Tensor queries = graph.pointwise(
      scores, formula(fe::PointwiseMode_t::GEN_INDEX, fe::DataType_t::INT32).set_axis(2));
  queries->set_data_type(fe::DataType_t::INT32);
  const Tensor is_kept =
      graph.pointwise(queries, bounds, formula(comparison, fe::DataType_t::BOOLEAN));
  is_kept->set_data_type(fe::DataType_t::BOOLEAN);
  return graph.pointwise(
      scores, std::make_shared<fe::graph::Tensor_attributes>(modifiers::get_negative_inf_value()),
      is_kept, formula(fe::PointwiseMode_t::BINARY_SELECT, fe::DataType_t::FLOAT));
}

class AttentionGraph {
 public:
  using enum CudnnAttention::Operand;

  AttentionGraph(Graph& graph, const CudnnAttention& a) : graph_(graph), a_(a) {}

  void AddForward() {
    auto options = Options<fe::graph::SDPA_attributes>();
    options.set_generate_stats(true);
    // The gradient is always composite, and must draw the same masks.
    if (a_.dropout > 0) options.set_implementation(fe::AttentionImplementation_t::COMPOSITE);
    const auto [y, statistics] = graph_.sdpa(Input(kQ), Input(kK), Input(kV), options);
    Describe(*y, kY).set_output(true);
    Describe(*statistics, kStatistics).set_output(true);
  }

  void AddGradient() {
    const auto [dq, dk, dv] =
        graph_.sdpa_backward(Input(kQ), Input(kK), Input(kV), Input(kY), Input(kDy),
                             Input(kStatistics), Options<fe::graph::SDPA_backward_attributes>());
    Describe(*dq, kDq).set_output(true);
    Describe(*dk, kDk).set_output(true);
    Describe(*dv, kDv).set_output(true);
  }

 private:
  // cuDNN's axes are samples, heads, positions and features.
  fe::graph::Tensor_attributes& Describe(fe::graph::Tensor_attributes& tensor,
                                         CudnnAttention::Operand operand) const {
    const auto by_head = [&](int64_t heads, int64_t stride) {
      tensor.set_data_type(fe::DataType_t::BFLOAT16)
          .set_dim({a_.samples, heads, a_.length, a_.head_dim})
          .set_stride({a_.length * stride, a_.head_dim, stride, 1});
    };
    const auto contiguous = [&](fe::DataType_t type, const Dims& d) {
      tensor.set_data_type(type).set_dim(d).set_stride({d[1] * d[2] * d[3], d[2] * d[3], d[3], 1});
    };
    if (operand == kQ || operand == kDq) {
      by_head(a_.heads, a_.q_stride);
    } else if (operand == kY || operand == kDy) {
      by_head(a_.heads, a_.heads * a_.head_dim);
    } else if (operand == kStatistics) {
      contiguous(fe::DataType_t::FLOAT, {a_.samples, a_.heads, a_.length, 1});
    } else if (operand == kSeed || operand == kOffset) {
      contiguous(fe::DataType_t::INT64, {1, 1, 1, 1});
    } else if (operand == kSegmentFirsts || operand == kSegmentLasts) {
      contiguous(fe::DataType_t::INT32, {a_.samples, 1, 1, a_.length});
    } else {
      by_head(a_.kv_heads, a_.kv_stride);
    }
    return tensor.set_uid(IdOf(operand));
  }

  Tensor Input(CudnnAttention::Operand operand) {
    fe::graph::Tensor_attributes tensor;
    return graph_.tensor(Describe(tensor, operand));
  }

  template <typename Attributes>
  Attributes Options() {
    Attributes options;
    options.set_attn_scale(a_.scale);
    if (a_.dropout > 0) options.set_dropout(a_.dropout, Input(kSeed), Input(kOffset));
    // A query sees the keys after query - left, up to query + right.
    std::optional<int64_t> left, right;
    if (a_.window < a_.length) left = a_.window, right = a_.window - 1;
    if (a_.causal) right = 0;
    if (a_.segmented) return options.set_score_mod(SegmentMask(left, right));
    if (left) options.set_diagonal_band_left_bound(static_cast<int>(*left));
    if (right) options.set_diagonal_band_right_bound(static_cast<int>(*right));
    return options;
  }

  // cuDNN's ragged layout needs a bound on the number of segments, which only the data know. So
  // this masks the scores instead. The bounds go by key, since before Hopper the gradient's kernel
  // has no room for another vector by query. The front end leaves the band to this function too.
  std::function<Tensor(std::shared_ptr<Graph>, Tensor)> SegmentMask(std::optional<int64_t> left,
                                                                    std::optional<int64_t> right) {
    const Tensor first = a_.causal ? nullptr : Input(kSegmentFirsts);
    const Tensor last = Input(kSegmentLasts);
    return [=, length = a_.length](const std::shared_ptr<Graph>& graph, Tensor scores) {
      if (first) scores = KeepQueries(*graph, scores, fe::PointwiseMode_t::CMP_GE, first);
      scores = KeepQueries(*graph, scores, fe::PointwiseMode_t::CMP_LE, last);
      return modifiers::sliding_window_mask(graph, scores, fe::DiagonalAlignment_t::TOP_LEFT, left,
                                            right, length, length, nullptr, nullptr);
    };
  }

  Graph& graph_;
  const CudnnAttention& a_;
};

void AddOperations(Graph& graph, const CudnnAttention& a) {
  graph.set_io_data_type(fe::DataType_t::BFLOAT16);
  AttentionGraph attention(graph, a);
  a.is_gradient ? attention.AddGradient() : attention.AddForward();
}

// Some of cuDNN's kernels round the rate to sixteenths without saying so. Those for these GPUs
// resolve it to 16 bits.
absl::Status CheckDropoutRate(float rate, int sm) {
  if (sm < 100 || sm / 10 == 12 || rate * 16 == std::floor(rate * 16)) return absl::OkStatus();
  return absl::UnimplementedError(
      "on this GPU, cuDNN's needs a dropout rate that is a multiple of 1/16");
}

// Attention has few engines, and their workspace grows only with the operands.
void RuleOutEngines(Graph& /*graph*/, const CudnnAttention& /*a*/) {}

void AddOperations(Graph& graph, const CudnnConvolution& c) {
  using enum CudnnConvolution::Role;
  const fe::DataType_t type =
      c.math == CudnnConvolution::Math::kBf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::FLOAT;
  graph.set_io_data_type(type);
  const auto describe = [&](fe::graph::Tensor_attributes& tensor, CudnnConvolution::Role role) {
    const auto [n, h, w, channels] = c.shapes[role];
    tensor.set_uid(IdOf(role))
        .set_data_type(type)
        .set_dim({n, channels, h, w})
        .set_stride({h * w * channels, 1, w * channels, channels})
        .set_alignment(32);
  };
  const auto input = [&](CudnnConvolution::Role role) {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, role);
    return graph.tensor(tensor);
  };
  const auto with_window = [&](auto options) {
    const auto dims = [](CudnnConvolution::PerAxis values) { return Dims{values[0], values[1]}; };
    options.set_pre_padding(dims(c.pad_begin))
        .set_post_padding(dims(c.pad_end))
        .set_stride(dims(c.stride))
        .set_dilation(dims(c.dilation));
    return options;
  };
  Tensor result;
  if (c.result == kOutput) {
    result = graph.conv_fprop(input(kInput), input(kFilters),
                              with_window(fe::graph::Conv_fprop_attributes()));
  } else if (c.result == kInput) {
    result = graph.conv_dgrad(input(kOutput), input(kFilters),
                              with_window(fe::graph::Conv_dgrad_attributes()));
  } else {
    result = graph.conv_wgrad(input(kOutput), input(kInput),
                              with_window(fe::graph::Conv_wgrad_attributes()));
  }
  describe(result->set_output(true), c.result);
}

void RuleOutEngines(Graph& graph, const CudnnConvolution& c) {
  using enum fe::NumericalNote_t;
  std::vector notes = {DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION};
  if (c.math == CudnnConvolution::Math::kFp32) notes.push_back(TENSOR_CORE);
  if (c.deterministic) notes.push_back(NONDETERMINISTIC);
  graph.deselect_numeric_notes(notes);
  // Good engines may copy each operand to another layout, or pad it. The limit must not depend on
  // how much memory happens to be free, or ranks would choose differently.
  int64_t operand_bytes = 0;
  for (const auto& [n, h, w, channels] : c.shapes)
    operand_bytes += n * h * w * channels * (c.math == CudnnConvolution::Math::kBf16 ? 2 : 4);
  graph.deselect_workspace_greater_than(std::max(int64_t{1} << 30, 2 * operand_bytes));
}

class FrontendPlan : public Cudnn::Plan {
 public:
  explicit FrontendPlan(cudnnHandle_t handle) : handle_(handle) {}

  Graph& graph() { return graph_; }

  std::string engine() const override {
    std::string name;
    return graph_.get_plan_name(name).is_good() ? name : "unnamed";
  }
  int64_t workspace_bytes() const override { return graph_.get_workspace_size(); }

  absl::Status Run(cudaStream_t stream, std::span<const void* const> addresses,
                   void* workspace) override {
    if (handle_ == nullptr) return absl::FailedPreconditionError("this plan has no GPU to run on");
    for (size_t i = 0; i < addresses.size(); ++i)
      if (addresses[i] != nullptr) addresses_[IdOf(i)] = const_cast<void*>(addresses[i]);
    LS_TRY(CheckCudnn(cudnnSetStream(handle_, stream)));
    return TryFrontend(absl::StatusCode::kInternal,
                       [&] { return graph_.execute(handle_, addresses_, workspace); });
  }

 private:
  cudnnHandle_t handle_;
  Graph graph_;
  std::unordered_map<int64_t, void*> addresses_;
};

class Frontend : public Cudnn {
 public:
  Frontend(cudnnHandle_t handle, int sm) : handle_(handle, cudnnDestroy), sm_(sm) {}
  Frontend(std::shared_ptr<fe::DeviceProperties> description, int sm)
      : description_(std::move(description)), sm_(sm) {}

  absl::StatusOr<std::unique_ptr<Plan>> MakePlan(const CudnnProblem& problem) override {
    if (const auto* attention = std::get_if<CudnnAttention>(&problem))
      LS_TRY(CheckDropoutRate(attention->dropout, sm_));
    auto plan = std::make_unique<FrontendPlan>(handle_.get());
    LS_TRY(TryFrontend(absl::StatusCode::kUnimplemented, [&] {
      return std::visit([&](const auto& p) { return Build(plan->graph(), p); }, problem);
    }));
    return plan;
  }

 private:
  template <typename Problem>
  fe::error_t Build(Graph& graph, const Problem& problem) {
    graph.set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    graph.set_sm_version(sm_).set_device_properties(description_);
    AddOperations(graph, problem);
    fe::error_t error = graph.validate();
    if (error.is_good()) error = graph.build_operation_graph(handle_.get());
    if (error.is_good())
      error = graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
    if (error.is_bad()) return error;
    RuleOutEngines(graph, problem);
    error = graph.check_support();
    return error.is_good() ? graph.build_plans() : error;
  }

  std::shared_ptr<cudnnContext> handle_;
  std::shared_ptr<fe::DeviceProperties> description_;
  int sm_;
};

// NVRTC opens its builtins library by name. That fails if only our run path leads to the toolkit,
// so this loads the library first.
void LoadRuntimeCompiler() {
  Dl_info compiler{};
  if (dladdr(reinterpret_cast<void*>(&nvrtcVersion), &compiler) == 0) return;
  const std::string prefix = absl::StrCat("libnvrtc-builtins.so.", CUDART_VERSION / 1000, ".");
  std::error_code ignored;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(
           std::filesystem::path(compiler.dli_fname).parent_path(), ignored)) {
    if (file.filename().string().starts_with(prefix)) dlopen(file.c_str(), RTLD_LAZY);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Cudnn>> Cudnn::Open() {
  LoadRuntimeCompiler();
  int gpu = 0, major = 0, minor = 0;
  LS_TRY(Check(cudaGetDevice(&gpu), "cuDNN's GPU"));
  LS_TRY(
      Check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu), "cuDNN's GPU"));
  LS_TRY(
      Check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu), "cuDNN's GPU"));
  cudnnHandle_t handle = nullptr;
  LS_TRY(CheckCudnn(cudnnCreate(&handle)));
  return std::make_unique<Frontend>(handle, 10 * major + minor);
}

absl::StatusOr<std::unique_ptr<Cudnn>> Cudnn::ForDescribedGpu(std::string_view description,
                                                              int sm) {
  LoadRuntimeCompiler();
  auto properties = std::make_shared<fe::DeviceProperties>();
  LS_TRY(TryFrontend(absl::StatusCode::kInvalidArgument, [&] {
    return properties->deserialize({description.begin(), description.end()});
  }));
  return std::make_unique<Frontend>(std::move(properties), sm);
}

}  // namespace lockstep::cuda
