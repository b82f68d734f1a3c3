// A double of cuDNN's backend API. A descriptor is created, set,
// finalized and then only read. It may be destroyed once those that name it are finalized.

#include <cudnn_graph.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda/doubles/cudnn_engines.h"
#include "tests/cuda/doubles/cudnn_fusion.h"
#include "tests/cuda/doubles/machine.h"
#include "tests/cuda/doubles/numbers.h"

namespace lockstep::doubles::cudnn {
namespace {

using Kind = cudnnBackendDescriptorType_t;
using Name = cudnnBackendAttributeName_t;
using Type = cudnnBackendAttributeType_t;

struct Context {
  int gpu;
  cudaStream_t stream = nullptr;
};

struct Descriptor {
  Kind kind;
  bool finalized = false;
  std::map<Name, std::vector<int64_t>> attributes;  // Pointers and doubles by their bits.

  // Finalizing fills these, and hands them on from operation to graph, engine, config and plan.
  Operation op;
  Engine engine = kUnbuildable;
  int gpu = -1;

  bool Has(Name name) const { return attributes.contains(name); }
  int64_t Get(Name name, int64_t otherwise = 0) const {
    return Has(name) ? attributes.at(name)[0] : otherwise;
  }
  void* Pointer(Name name) const { return std::bit_cast<void*>(Get(name)); }
  const Descriptor& Child(Name name) const { return *Handles<Descriptor>::Find(Pointer(name)); }
};

constexpr bool kOptional = false;

// An attribute that can be set.
struct Rule {
  Name name;
  Type type;
  bool required = true;
  int64_t most = 1;
  Kind child = CUDNN_BACKEND_TENSOR_DESCRIPTOR;
  Role role = kNoRole;
  bool output = false;
};

Rule List(Name name, Type type, int64_t most = CUDNN_DIM_MAX) { return {name, type, true, most}; }
Rule Link(Name name, Kind child) { return {name, CUDNN_TYPE_BACKEND_DESCRIPTOR, true, 1, child}; }

Rule In(Name name, Role role, bool required = true) {
  return {.name = name, .type = CUDNN_TYPE_BACKEND_DESCRIPTOR, .required = required, .role = role};
}

Rule Out(Name name, Role role, bool required = true) {
  Rule rule = In(name, role, required);
  rule.output = true;
  return rule;
}

// An operation's alpha comes before its beta.
const std::vector<Rule>& Rules(Kind kind) {
  static const auto& rules = *new std::map<Kind, std::vector<Rule>>{
      {CUDNN_BACKEND_TENSOR_DESCRIPTOR,
       {{CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE},
        {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64},
        List(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64),
        List(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64),
        {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, kOptional},
        {CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, kOptional}}},
      {CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
       {{CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE},
        {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE},
        {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64},
        List(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64),
        List(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64),
        List(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64),
        List(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64)}},
      {CUDNN_BACKEND_RESAMPLE_DESCRIPTOR,
       {{CUDNN_ATTR_RESAMPLE_MODE, CUDNN_TYPE_RESAMPLE_MODE},
        {CUDNN_ATTR_RESAMPLE_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, kOptional},
        {CUDNN_ATTR_RESAMPLE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION, kOptional},
        {CUDNN_ATTR_RESAMPLE_PADDING_MODE, CUDNN_TYPE_PADDING_MODE, kOptional},
        {CUDNN_ATTR_RESAMPLE_SPATIAL_DIMS, CUDNN_TYPE_INT64},
        List(CUDNN_ATTR_RESAMPLE_WINDOW_DIMS, CUDNN_TYPE_FRACTION),
        List(CUDNN_ATTR_RESAMPLE_STRIDES, CUDNN_TYPE_FRACTION),
        List(CUDNN_ATTR_RESAMPLE_PRE_PADDINGS, CUDNN_TYPE_FRACTION),
        List(CUDNN_ATTR_RESAMPLE_POST_PADDINGS, CUDNN_TYPE_FRACTION)}},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
       {In(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, kX),
        In(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, kW),
        Out(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, kY),
        Link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
             CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR),
        {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT},
        {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT}}},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
       {Out(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, kX),
        In(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, kW),
        In(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, kY),
        Link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
             CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR),
        {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, CUDNN_TYPE_FLOAT},
        {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA, CUDNN_TYPE_FLOAT}}},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
       {In(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, kX),
        Out(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, kW),
        In(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, kY),
        Link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
             CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR),
        {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, CUDNN_TYPE_FLOAT},
        {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA, CUDNN_TYPE_FLOAT}}},
      {CUDNN_BACKEND_OPERATION_RESAMPLE_FWD_DESCRIPTOR,
       {In(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_XDESC, kX),
        Out(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_YDESC, kY),
        Link(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_DESC, CUDNN_BACKEND_RESAMPLE_DESCRIPTOR),
        {CUDNN_ATTR_OPERATION_RESAMPLE_FWD_ALPHA, CUDNN_TYPE_DOUBLE, kOptional},
        {CUDNN_ATTR_OPERATION_RESAMPLE_FWD_BETA, CUDNN_TYPE_DOUBLE, kOptional}}},
      {CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR,
       {{CUDNN_ATTR_OPERATION_NORM_FWD_MODE, CUDNN_TYPE_NORM_MODE},
        {CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, CUDNN_TYPE_NORM_FWD_PHASE},
        In(CUDNN_ATTR_OPERATION_NORM_FWD_XDESC, kX),
        In(CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC, kScale),
        In(CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC, kBias),
        In(CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC, kEpsilon),
        Out(CUDNN_ATTR_OPERATION_NORM_FWD_YDESC, kY),
        Out(CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC, kMean),
        Out(CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC, kInvStd),
        In(CUDNN_ATTR_OPERATION_NORM_FWD_EXP_AVG_FACTOR_DESC, kFactor, kOptional),
        In(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_MEAN_DESC, kOldMean, kOptional),
        In(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_VAR_DESC, kOldVariance, kOptional),
        Out(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_MEAN_DESC, kNewMean, kOptional),
        Out(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_VAR_DESC, kNewVariance, kOptional)}},
      {CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR,
       {{CUDNN_ATTR_OPERATION_NORM_BWD_MODE, CUDNN_TYPE_NORM_MODE},
        In(CUDNN_ATTR_OPERATION_NORM_BWD_XDESC, kX),
        In(CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC, kDy),
        In(CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC, kScale),
        In(CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC, kMean),
        In(CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC, kInvStd),
        In(CUDNN_ATTR_OPERATION_NORM_BWD_EPSILON_DESC, kEpsilon, kOptional),
        Out(CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC, kDx),
        Out(CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC, kDScale),
        Out(CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC, kDBias)}},
      {CUDNN_BACKEND_MATMUL_DESCRIPTOR, {{CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE}}},
      {CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
       {{CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE},
        {CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE},
        {CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, kOptional}}},
      {CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
       {{CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE},
        {CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE}}},
      {CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
       {In(CUDNN_ATTR_OPERATION_MATMUL_ADESC, kX), In(CUDNN_ATTR_OPERATION_MATMUL_BDESC, kX),
        Out(CUDNN_ATTR_OPERATION_MATMUL_CDESC, kY),
        Link(CUDNN_ATTR_OPERATION_MATMUL_DESC, CUDNN_BACKEND_MATMUL_DESCRIPTOR)}},
      {CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
       {In(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, kX),
        In(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, kX, kOptional),
        In(CUDNN_ATTR_OPERATION_POINTWISE_TDESC, kX, kOptional),
        Out(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, kY),
        Link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, CUDNN_BACKEND_POINTWISE_DESCRIPTOR)}},
      {CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
       {In(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, kX), Out(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, kY),
        Link(CUDNN_ATTR_OPERATION_REDUCTION_DESC, CUDNN_BACKEND_REDUCTION_DESCRIPTOR)}},
      {CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR,
       {In(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, kX), Out(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, kY)}},
      {CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
       {List(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 50),
        {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, kOptional}}},
      {CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
       {Link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR),
        {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE}}},
      {CUDNN_BACKEND_ENGINE_DESCRIPTOR, {}},  // Only a config can fill one.
      {CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
       {Link(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR)}},
      {CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
       {Link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR),
        {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, kOptional}}},
      {CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
       {List(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, INT32_MAX),
        List(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, INT32_MAX),
        {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR}}}};
  Require(rules.contains(kind), "the double lacks this descriptor", CUDNN_STATUS_NOT_SUPPORTED);
  return rules.at(kind);
}

thread_local std::array<char, 256> last_error;

template <typename Body>
cudnnStatus_t Guard(Body body) {
  try {
    body();
    return CUDNN_STATUS_SUCCESS;
  } catch (const Refusal& refusal) {
    std::snprintf(last_error.data(), last_error.size(), "%s", refusal.why.c_str());
    return refusal.status;
  }
}

void RequireNonNull(const void* pointer) {
  Require(pointer != nullptr, "an argument is null", CUDNN_STATUS_BAD_PARAM_NULL_POINTER);
}

Descriptor& Find(const void* handle) {
  RequireNonNull(handle);
  return *Handles<Descriptor>::Find(handle);
}

const Descriptor& FindFinalized(const void* handle, Kind kind) {
  const Descriptor& d = Find(handle);
  Require(d.kind == kind, "a descriptor is of the wrong type");
  Require(d.finalized, "a descriptor is not finalized", CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED);
  return d;
}

Context& FindContext(const void* handle) {
  RequireNonNull(handle);
  Context& context = *Handles<Context>::Find(handle);
  if (context.gpu != CurrentGpu()) Breach("a cuDNN handle is used while another device is current");
  return context;
}

std::string Label(Name name) { return "attribute " + std::to_string(name); }
bool IsReal(Type type) { return type == CUDNN_TYPE_FLOAT || type == CUDNN_TYPE_DOUBLE; }

int64_t Element(Type type, const void* array, int64_t i) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN:
      return static_cast<const uint8_t*>(array)[i];
    case CUDNN_TYPE_INT64:
      return static_cast<const int64_t*>(array)[i];
    case CUDNN_TYPE_FLOAT:
      return std::bit_cast<int64_t>(double{static_cast<const float*>(array)[i]});
    case CUDNN_TYPE_DOUBLE:
      return std::bit_cast<int64_t>(static_cast<const double*>(array)[i]);
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_BACKEND_DESCRIPTOR:
      return reinterpret_cast<intptr_t>(static_cast<void* const*>(array)[i]);
    case CUDNN_TYPE_FRACTION: {
      const auto [top, bottom] = static_cast<const cudnnFraction_t*>(array)[i];
      Require(bottom > 0 && top % bottom == 0, "pooling takes whole numbers");
      return top / bottom;
    }
    default:
      return static_cast<const int32_t*>(array)[i];  // An enumeration.
  }
}

void Set(Descriptor& d, Name name, Type type, int64_t count, const void* array) {
  Require(!d.finalized, "the descriptor is finalized", CUDNN_STATUS_NOT_INITIALIZED);
  const std::vector<Rule>& rules = Rules(d.kind);
  const auto rule = std::ranges::find(rules, name, &Rule::name);
  Require(rule != rules.end(),
          Label(name) + " is not one that the double lets this descriptor set");
  Require(type == rule->type || (IsReal(type) && IsReal(rule->type)) ||
              (type == CUDNN_TYPE_INT64 && rule->type == CUDNN_TYPE_FRACTION),
          Label(name) + " has another type", CUDNN_STATUS_BAD_PARAM_ATTRIBUTE_TYPE);
  Require(count >= 1 && count <= rule->most, Label(name) + " has another number of elements");
  RequireNonNull(array);
  if (IsDeviceMemory(array, 1)) Breach("cudnnBackendSetAttribute takes the address of a pointer");
  std::vector<int64_t> elements(count);
  for (int64_t i = 0; i < count; ++i) elements[i] = Element(type, array, i);
  if (name == CUDNN_ATTR_OPERATIONGRAPH_OPS) {
    for (const int64_t element : elements) {
      const Descriptor& child = Find(std::bit_cast<void*>(element));
      Require(child.finalized && child.op.type == child.kind, "a graph takes finalized operations");
    }
  } else if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    FindFinalized(std::bit_cast<void*>(elements[0]), rule->child);
  }
  d.attributes[name] = elements;
}

Tensor ToTensor(const Descriptor& d) {
  return {d.Get(CUDNN_ATTR_TENSOR_UNIQUE_ID),
          d.Get(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT),
          static_cast<cudnnDataType_t>(d.Get(CUDNN_ATTR_TENSOR_DATA_TYPE)),
          d.attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS),
          d.attributes.at(CUDNN_ATTR_TENSOR_STRIDES),
          d.Get(CUDNN_ATTR_TENSOR_IS_BY_VALUE) != 0,
          /*output=*/false,
          d.Get(CUDNN_ATTR_TENSOR_IS_VIRTUAL) != 0};
}

void RequireSetTo(const Descriptor& d, Name name, int64_t value) {
  Require(d.Get(name, value) == value, Label(name) + " has a value that no engine supports",
          CUDNN_STATUS_NOT_SUPPORTED);
}

Operation::Pair Spatial(const Descriptor& d, Name name, int64_t least) {
  const std::vector<int64_t>& v = d.attributes.at(name);
  Require(v.size() == 2 && std::ranges::min(v) >= least, Label(name) + " is out of range");
  return {v[0], v[1]};
}

void FinalizeConvolution(Descriptor& d) {
  RequireSetTo(d, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, 2);
  RequireSetTo(d, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT);
  d.op.stride = Spatial(d, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 1);
  d.op.dilation = Spatial(d, CUDNN_ATTR_CONVOLUTION_DILATIONS, 1);
  d.op.before = Spatial(d, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 0);
  d.op.after = Spatial(d, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, 0);
  d.op.flips_filter = d.Get(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CONVOLUTION;
}

void FinalizeResample(Descriptor& d) {
  RequireSetTo(d, CUDNN_ATTR_RESAMPLE_SPATIAL_DIMS, 2);
  RequireSetTo(d, CUDNN_ATTR_RESAMPLE_COMP_TYPE, CUDNN_DATA_FLOAT);
  RequireSetTo(d, CUDNN_ATTR_RESAMPLE_PADDING_MODE, CUDNN_ZERO_PAD);
  d.op.counts_padding = d.Get(CUDNN_ATTR_RESAMPLE_MODE) == CUDNN_RESAMPLE_AVGPOOL_INCLUDE_PADDING;
  if (!d.op.counts_padding)
    RequireSetTo(d, CUDNN_ATTR_RESAMPLE_MODE, CUDNN_RESAMPLE_AVGPOOL_EXCLUDE_PADDING);
  d.op.window = Spatial(d, CUDNN_ATTR_RESAMPLE_WINDOW_DIMS, 1);
  d.op.stride = Spatial(d, CUDNN_ATTR_RESAMPLE_STRIDES, 1);
  d.op.before = Spatial(d, CUDNN_ATTR_RESAMPLE_PRE_PADDINGS, 0);
  d.op.after = Spatial(d, CUDNN_ATTR_RESAMPLE_POST_PADDINGS, 0);
}

void FinalizeOperation(Descriptor& d) {
  RequireSetTo(d, CUDNN_ATTR_OPERATION_NORM_FWD_MODE, CUDNN_BATCH_NORM);
  RequireSetTo(d, CUDNN_ATTR_OPERATION_NORM_BWD_MODE, CUDNN_BATCH_NORM);
  RequireSetTo(d, CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, CUDNN_NORM_FWD_TRAINING);
  Operation op = std::exchange(d.op, {});
  op.type = d.kind;
  double* scalar = &op.alpha;
  for (const Rule& rule : Rules(d.kind)) {
    if (IsReal(rule.type)) {
      if (d.Has(rule.name)) *scalar = std::bit_cast<double>(d.Get(rule.name));
      scalar = &op.beta;
    } else if (rule.role != kNoRole && d.Has(rule.name)) {
      op.tensors[rule.role] = ToTensor(d.Child(rule.name));
      op.tensors[rule.role].output = rule.output;
    }
  }
  if (op.tensors.contains(kW)) {
    const std::vector<int64_t>& w = op.tensors.at(kW).dims;
    Require(w.size() == 4, "two spatial dimensions need a filter of four");
    op.window = {w[2], w[3]};
  }
  Check(op);
  d.op = op;
}

void FinalizeNode(Descriptor& d) {
  Node node = {d.kind};
  for (const Rule& rule : Rules(d.kind)) {
    if (!d.Has(rule.name)) continue;
    const Descriptor& child = d.Child(rule.name);
    if (rule.role != kNoRole) {
      (rule.output ? node.output : node.inputs.emplace_back()) = ToTensor(child);
      continue;
    }
    node.mode = child.Get(CUDNN_ATTR_POINTWISE_MODE, child.Get(CUDNN_ATTR_REDUCTION_OPERATOR));
    node.axis = child.Get(CUDNN_ATTR_POINTWISE_AXIS, -1);
  }
  Check(node);
  d.op = {.type = d.kind, .nodes = {node}};
}

void FinalizeGraph(Descriptor& d) {
  const std::vector<int64_t>& operations = d.attributes.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  d.op.nodes.clear();
  for (const int64_t operation : operations) {
    const std::vector<Node>& own = Find(std::bit_cast<void*>(operation)).op.nodes;
    Require(!own.empty() || operations.size() == 1, "the double fuses no such operation",
            CUDNN_STATUS_NOT_SUPPORTED);
    d.op.nodes.insert(d.op.nodes.end(), own.begin(), own.end());
  }
  if (!d.op.nodes.empty()) CheckFusion(d.op.nodes);
  std::set<int64_t> ids;
  for (const auto& [role, tensor] : d.op.tensors) {
    Require(ids.insert(tensor.id).second, "two tensors share an id",
            CUDNN_STATUS_BAD_PARAM_DUPLICATED_ENTRIES);
  }
  d.gpu = CurrentGpu();
}

std::map<int64_t, void*> Pointers(const Descriptor& pack) {
  const std::vector<int64_t>& ids = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const std::vector<int64_t>& data = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  Require(ids.size() == data.size(), "ids and pointers differ in number");
  std::map<int64_t, void*> pointers;
  for (size_t i = 0; i < ids.size(); ++i) pointers[ids[i]] = std::bit_cast<void*>(data[i]);
  Require(pointers.size() == ids.size(), "an id repeats",
          CUDNN_STATUS_BAD_PARAM_DUPLICATED_ENTRIES);
  return pointers;
}

void Finalize(Descriptor& d) {
  Require(!d.finalized, "the descriptor is finalized already");
  for (const Rule& rule : Rules(d.kind)) {
    Require(d.Has(rule.name) || !rule.required, Label(rule.name) + " is required");
    if (!d.Has(rule.name)) continue;
    if (rule.type == CUDNN_TYPE_HANDLE) FindContext(d.Pointer(rule.name));
    if (rule.type == CUDNN_TYPE_BACKEND_DESCRIPTOR && rule.role == kNoRole) {
      const Descriptor& child = d.Child(rule.name);
      d.op = child.op;
      d.engine = child.engine;
      d.gpu = child.gpu;
    }
  }
  switch (d.kind) {
    case CUDNN_BACKEND_TENSOR_DESCRIPTOR:
      Check(ToTensor(d));
      break;
    case CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR:
      FinalizeConvolution(d);
      break;
    case CUDNN_BACKEND_RESAMPLE_DESCRIPTOR:
      FinalizeResample(d);
      break;
    case CUDNN_BACKEND_MATMUL_DESCRIPTOR:
    case CUDNN_BACKEND_POINTWISE_DESCRIPTOR:
    case CUDNN_BACKEND_REDUCTION_DESCRIPTOR:
      RequireSetTo(d, CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT);
      RequireSetTo(d, CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT);
      break;
    case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
    case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
    case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
    case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
      FinalizeNode(d);
      break;
    case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR:
      FinalizeGraph(d);
      break;
    case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR:
      Require(d.Get(CUDNN_ATTR_ENGINEHEUR_MODE) < CUDNN_HEUR_MODES_COUNT, "there is no such mode");
      break;
    case CUDNN_BACKEND_ENGINE_DESCRIPTOR:
      throw Refusal{CUDNN_STATUS_BAD_PARAM, "the double's engines come only from its heuristics"};
    case CUDNN_BACKEND_ENGINECFG_DESCRIPTOR:
      break;
    case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR:
      // Any status of the category may come, so a caller must use CUDNN_STATUS_CATEGORY.
      Require(d.engine != kUnbuildable, "the engine does not support this problem",
              d.op.tensors.contains(kW) ? CUDNN_STATUS_NOT_SUPPORTED_SHAPE
                                        : CUDNN_STATUS_NOT_SUPPORTED);
      break;
    case CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR:
      Pointers(d);
      break;
    default:
      FinalizeOperation(d);
  }
  d.finalized = true;
}

// With no room or no array, the count is of all that there is. Descriptors are never created here:
// the caller's own are filled, and come back finalized.
int64_t Get(const Descriptor& d, Name name, Type type, int64_t room, void* array) {
  Require(d.finalized, "the descriptor is not finalized", CUDNN_STATUS_NOT_INITIALIZED);
  const auto is = [&](Name wanted, Kind owner, Type its_type) {
    if (name != wanted || d.kind != owner) return false;
    Require(type == its_type, Label(name) + " has another type",
            CUDNN_STATUS_BAD_PARAM_ATTRIBUTE_TYPE);
    return true;
  };
  const auto give = [&]<typename T>(const std::vector<T>& values) {
    if (room <= 0 || array == nullptr) return std::ssize(values);
    const int64_t count = std::min(room, std::ssize(values));
    std::copy_n(values.begin(), count, static_cast<T*>(array));
    return count;
  };
  const auto fill = [&](Kind kind, const std::vector<Engine>& engines) {
    if (room <= 0 || array == nullptr) return std::ssize(engines);
    const int64_t count = std::min(room, std::ssize(engines));
    for (int64_t i = 0; i < count; ++i) {
      Descriptor& target = Find(static_cast<void**>(array)[i]);
      Require(target.kind == kind && !target.finalized,
              Label(name) + " fills only fresh descriptors of its type");
      target = {kind, true, {}, d.op, engines[i], d.gpu};
    }
    return count;
  };
  if (is(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
         CUDNN_TYPE_BACKEND_DESCRIPTOR)) {
    const auto mode = static_cast<cudnnBackendHeurMode_t>(d.Get(CUDNN_ATTR_ENGINEHEUR_MODE));
    return fill(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, Heuristics(d.op, mode));
  }
  if (is(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
         CUDNN_TYPE_BACKEND_DESCRIPTOR)) {
    return fill(CUDNN_BACKEND_ENGINE_DESCRIPTOR, {d.engine});
  }
  if (is(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_BACKEND_ENGINE_DESCRIPTOR,
         CUDNN_TYPE_NUMERICAL_NOTE)) {
    return give(Notes(d.engine));
  }
  if (is(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_BACKEND_ENGINE_DESCRIPTOR,
         CUDNN_TYPE_BEHAVIOR_NOTE))
    return 0;
  if (is(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_TYPE_INT64)) {
    return give(std::vector<int64_t>{d.engine});
  }
  Require(is(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
             CUDNN_TYPE_INT64) ||
              is(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                 CUDNN_TYPE_INT64),
          Label(name) + " is not one that the double reads from this descriptor");
  return give(std::vector{kWorkspaceBytes});
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return CUDNN_VERSION; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return "CUDNN_STATUS_SUCCESS";
  if (status == CUDNN_STATUS_NOT_INITIALIZED) return "CUDNN_STATUS_NOT_INITIALIZED";
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_BAD_PARAM) return "CUDNN_STATUS_BAD_PARAM";
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED)
    return "CUDNN_STATUS_NOT_SUPPORTED";
  return "CUDNN_STATUS_INTERNAL_ERROR";
}

// The message is the calling thread's, and reading clears it.
void cudnnGetLastErrorString(char* message, size_t max_size) {
  std::snprintf(message, max_size, "%s", last_error.data());
  last_error[0] = '\0';
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return Guard([&] {
    RequireNonNull(static_cast<void*>(handle));
    Handles<Context>::Create(handle, {CurrentGpu()});
  });
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return Guard([&] { Handles<Context>::Destroy(handle); });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  return Guard([&] { FindContext(handle).stream = streamId; });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t* descriptor) {
  return Guard([&] {
    RequireNonNull(static_cast<void*>(descriptor));
    Rules(descriptorType);
    Handles<Descriptor>::Create(descriptor, {descriptorType});
  });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return Guard([&] { Handles<Descriptor>::Destroy(descriptor); });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t elementCount, const void* arrayOfElements) {
  return Guard(
      [&] { Set(Find(descriptor), attributeName, attributeType, elementCount, arrayOfElements); });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  return Guard([&] { Finalize(Find(descriptor)); });
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t* elementCount,
                                       void* arrayOfElements) {
  return Guard([&] {
    const int64_t count =
        Get(Find(descriptor), attributeName, attributeType, requestedElementCount, arrayOfElements);
    if (elementCount != nullptr) *elementCount = count;
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
  return Guard([&] {
    const Context& context = FindContext(handle);
    const Descriptor& plan = FindFinalized(executionPlan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    const Descriptor& pack = FindFinalized(variantPack, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    if (plan.gpu != context.gpu) Breach("a cuDNN plan runs on a device that it was not built for");
    void* const workspace = pack.Pointer(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
    if (!plan.op.nodes.empty())
      return LaunchFusion(plan.op.nodes, Pointers(pack), workspace, context.stream);
    Launch(plan.op, plan.engine, Pointers(pack), workspace, context.stream);
  });
}

}  // extern "C"
}  // namespace lockstep::doubles::cudnn
