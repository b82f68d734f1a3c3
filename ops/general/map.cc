// Elementwise functions of broadcast values and of numbers. The attribute `function` is a Function.
// Its operand k is the input `inputs`[k], or the number `numbers`[k] if that is negative.
//
//   map           its first input has the result's shape, and may be overwritten
//   outer_map     any other
//   detached_map  any whose result has no gradient

#include <cmath>

#include "ops/general/helpers.h"

namespace lockstep {
namespace general {
namespace {

using enum Function;
using OperandList = std::vector<Operand>;

// Which of a function's operands may be bf16.
enum class Narrow { kAll, kInputs, kNone };

struct FunctionDef {
  std::string_view name;
  Function function;
  size_t operands;
  Narrow narrow = Narrow::kAll;
  bool detaches = false;
};

constexpr auto kFunctionDefs = std::to_array<FunctionDef>({
    {"abs", kAbs, 1},
    {"sign", kSign, 1, Narrow::kAll, true},
    {"exp", kExp, 1, Narrow::kInputs},
    {"expm1", kExpm1, 1, Narrow::kInputs},
    {"log", kLog, 1, Narrow::kInputs},
    {"log1p", kLog1p, 1, Narrow::kInputs},
    {"sqrt", kSqrt, 1},
    {"rsqrt", kRsqrt, 1, Narrow::kInputs},
    {"square", kSquare, 1, Narrow::kInputs},
    {"cube", kCube, 1, Narrow::kInputs},
    {"sin", kSin, 1},
    {"cos", kCos, 1},
    {"erf", kErf, 1},
    {"floor", kFloor, 1, Narrow::kNone, true},
    {"ceil", kCeil, 1, Narrow::kNone, true},
    {"round", kRound, 1, Narrow::kNone, true},
    {"trunc", kTrunc, 1, Narrow::kNone, true},
    {"softplus", kSoftplus, 1, Narrow::kInputs},
    {"hardswish", kHardswish, 1},
    {"hardsigmoid", kHardsigmoid, 1},
    {"whole", kWhole, 1, Narrow::kNone, true},
    {"detach", kSame, 1, Narrow::kAll, true},
    {"add", kAdd, 2},
    {"sub", kSub, 2},
    {"mul", kMul, 2},
    {"div", kDiv, 2},
    {"pow", kPow, 2, Narrow::kInputs},
    {"atan2", kAtan2, 2, Narrow::kInputs},
    {"remainder", kRemainder, 2},
    {"minimum", kMinimum, 2},
    {"maximum", kMaximum, 2},
    {"leaky_relu", kLeakyRelu, 2},
    {"eq", kEq, 2, Narrow::kNone, true},
    {"ne", kNe, 2, Narrow::kNone, true},
    {"lt", kLt, 2, Narrow::kNone, true},
    {"le", kLe, 2, Narrow::kNone, true},
    {"where", kWhere, 3},
    {"clamp", kClamp, 3},
    {"hardtanh", kHardtanh, 3},
    {"mul_add", kMulAdd, 3},
    {"place_if_equal", kPlaceIfEqual, 3, Narrow::kNone, true},
});

// These are the ops of ops/elementwise.cc.
constexpr auto kActivationOps =
    std::to_array<std::string_view>({"relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid"});

// The gradients have no entry, and take the defaults.
FunctionDef DefOf(Function function) {
  const auto found = std::ranges::find(kFunctionDefs, function, &FunctionDef::function);
  return found == kFunctionDefs.end() ? FunctionDef{.function = function} : *found;
}

Function FunctionOf(const Attrs& attrs) { return static_cast<Function>(attrs.GetInt("function")); }

absl::StatusOr<Shape> ShapeOfResult(const Graph& graph, const OperandList& operands) {
  Specs specs;
  for (const Operand& operand : operands) {
    if (const ValueId* id = std::get_if<ValueId>(&operand)) specs.push_back(graph.spec(*id));
  }
  return CommonShape(specs);
}

// Adding this changes no number, not even the sign of a zero.
constexpr double kNoOffset = -0.0;

// Returns the factor and the offset, if the function is x times the one plus the other.
std::optional<std::pair<double, double>> AsAffine(Function function, const OperandList& operands) {
  Floats numbers;
  for (const Operand& operand : operands) {
    if (const double* number = std::get_if<double>(&operand)) numbers.push_back(*number);
  }
  if (numbers.empty() || numbers.size() + 1 != operands.size()) return std::nullopt;
  const double number = numbers[0];
  const bool ends_in_number = std::holds_alternative<double>(operands.back());
  int exponent = 0;
  if (function == kAdd) return {{1, number}};
  if (function == kSub) return ends_in_number ? std::pair(1.0, -number) : std::pair(-1.0, number);
  if (function == kMul) return {{number, kNoOffset}};
  if (function == kMulAdd && ends_in_number) return {{number, numbers[1]}};
  // Only the reciprocal of a power of two is exact.
  if (function == kDiv && ends_in_number && std::abs(std::frexp(number, &exponent)) == 0.5 &&
      std::abs(exponent) < 100) {
    return {{1 / number, kNoOffset}};
  }
  return std::nullopt;
}

absl::StatusOr<ValueId> AddMapNode(Graph& graph, Function function, const OperandList& operands,
                                   const Shape& shape) {
  // A condition comes last, so that it is outside the Autocast and the result follows the others.
  // Before it come the values that the result can overwrite, and then the broadcast ones.
  constexpr int kCondition = 2;
  std::multimap<int, size_t> ordered;
  Floats numbers(operands.size());
  for (size_t k = 0; k < operands.size(); ++k) {
    if (const ValueId* id = std::get_if<ValueId>(&operands[k])) {
      const int is_broadcast = graph.spec(*id).shape != shape;
      ordered.emplace(function == kWhere && k == 0 ? kCondition : is_broadcast, k);
    } else {
      numbers[k] = std::get<double>(operands[k]);
    }
  }
  std::vector<ValueId> values;
  Ints inputs(operands.size(), -1);
  for (const auto& [order, k] : ordered) {
    inputs[k] = std::ssize(values);
    values.push_back(std::get<ValueId>(operands[k]));
  }
  const char* op = DefOf(function).detaches      ? "detached_map"
                   : ordered.begin()->first == 0 ? "map"
                                                 : "outer_map";
  return graph.Apply(
      op, std::move(values),
      {{"function", static_cast<int64_t>(function)}, {"inputs", inputs}, {"numbers", numbers}});
}

absl::StatusOr<Specs> InferMap(const Specs& in, const Attrs&) {
  LS_TRY_ASSIGN(const Shape shape, CommonShape(in));
  return Specs{F32(shape)};
}

Autocast AutocastOfMap(const Attrs& attrs) {
  const Narrow narrow = DefOf(FunctionOf(attrs)).narrow;
  if (narrow == Narrow::kNone) return {};
  const auto data = std::span(attrs.GetInts("inputs")).subspan(FunctionOf(attrs) == kWhere ? 1 : 0);
  const size_t count = data.size() - std::ranges::count(data, -1);
  return {count, narrow == Narrow::kAll && count > 0 ? 1U : 0U};
}

// Returns the gradient of the operand in[k], which may still have to be summed to its shape.
absl::StatusOr<ValueId> OperandGradient(Backward& b, const OperandList& in, size_t k) {
  Graph& graph = b.graph();
  const ValueId dy = b.output_gradient();
  const ValueId y = b.output();
  const Shape shape = graph.spec(std::get<ValueId>(in[k])).shape;
  const auto apply = [&](Function function, const OperandList& operands) {
    return ApplyFunction(graph, function, operands);
  };
  const auto times = [&](const Operand& factor) -> absl::StatusOr<ValueId> {
    if (const ValueId* id = std::get_if<ValueId>(&factor)) return ProductTo(graph, dy, *id, shape);
    LS_TRY_ASSIGN(const ValueId sum, SumTo(graph, dy, shape));
    return apply(kMul, {sum, factor});
  };
  const Function function = FunctionOf(b.attrs());
  static constexpr auto kOfOperand =
      std::to_array<std::pair<Function, Function>>({{kAbs, kAbsGrad},
                                                    {kLog, kDiv},
                                                    {kLog1p, kLog1pGrad},
                                                    {kSquare, kSquareGrad},
                                                    {kCube, kCubeGrad},
                                                    {kSin, kSinGrad},
                                                    {kCos, kCosGrad},
                                                    {kErf, kErfGrad},
                                                    {kSoftplus, kSoftplusGrad},
                                                    {kHardswish, kHardswishGrad},
                                                    {kHardsigmoid, kHardsigmoidGrad}});
  for (const auto& [forward, gradient] : kOfOperand) {
    if (function == forward) return apply(gradient, {dy, in[0]});
  }
  switch (function) {
    case kExp:
      return apply(kMul, {dy, y});
    case kExpm1:
      return apply(kExpm1Grad, {dy, y});
    case kSqrt:
      return apply(kSqrtGrad, {dy, y});
    case kRsqrt:
      return apply(kRsqrtGrad, {dy, y});
    case kAdd:
      return dy;
    case kSub:
      return k == 0 ? dy : times(-1.0);
    case kMul:
    case kMulAdd:
      return k == 2 ? dy : times(in[1 - k]);
    case kDiv: {
      if (k == 0) return apply(kDiv, {dy, in[1]});
      LS_TRY_ASSIGN(const ValueId product, times(in[0]));
      return apply(kDivisorGrad, {product, in[1]});
    }
    case kPow:
      return apply(k == 0 ? kBaseGrad : kExponentGrad, {dy, in[0], in[1]});
    case kAtan2: {
      LS_TRY_ASSIGN(const ValueId gradient, apply(kAtan2Grad, {dy, in[k], in[1 - k]}));
      return k == 0 ? gradient : apply(kMul, {gradient, -1.0});
    }
    case kRemainder:
      return k == 0 ? dy : apply(kModulusGrad, {dy, in[0], in[1]});
    case kMinimum:
      return apply(kLargerGrad, {dy, in[1 - k], in[k]});
    case kMaximum:
      return apply(kLargerGrad, {dy, in[k], in[1 - k]});
    case kLeakyRelu: {
      if (k == 1) return apply(kSlopeGrad, {dy, in[0]});
      // With a positive slope the result has the operand's sign, so the operand need not be kept.
      const double* slope = std::get_if<double>(&in[1]);
      return apply(kLeakyReluGrad,
                   {dy, slope != nullptr && *slope > 0 ? Operand(y) : in[0], in[1]});
    }
    case kWhere:
      if (k == 0) return Zeros(graph, shape);
      return apply(kWhere, k == 1 ? OperandList{in[0], dy, 0.0} : OperandList{in[0], 0.0, dy});
    case kClamp:
    case kHardtanh: {
      const std::array gradients = {function == kClamp ? kClampGrad : kHardtanhGrad,
                                    kLowerBoundGrad, kUpperBoundGrad};
      return apply(gradients.at(k), {dy, in[0], in[1], in[2]});
    }
    default:
      return Invalid("a gradient has no gradient");
  }
}

absl::Status MapGradient(Backward& b) {
  const Ints& inputs = b.attrs().GetInts("inputs");
  OperandList operands;
  for (size_t k = 0; k < inputs.size(); ++k) {
    operands.push_back(inputs[k] < 0 ? Operand(b.attrs().GetFloats("numbers")[k])
                                     : Operand(b.input(inputs[k])));
  }
  for (size_t k = 0; k < inputs.size(); ++k) {
    if (inputs[k] < 0 || !b.Needs(inputs[k])) continue;
    LS_TRY_ASSIGN(ValueId gradient, OperandGradient(b, operands, k));
    LS_TRY_ASSIGN(gradient, SumTo(b.graph(), gradient, b.graph().spec(b.input(inputs[k])).shape));
    b.Set(inputs[k], gradient);
  }
  return absl::OkStatus();
}

template <int kOperands>
std::function<Body(const KernelArgs&)> MapBodyOf(const Attrs& attrs) {
  MapBody<kOperands> fixed = {FunctionOf(attrs)};
  std::ranges::copy(attrs.GetFloats("numbers"), fixed.numbers.begin());
  return [fixed, inputs = attrs.GetInts("inputs")](const KernelArgs& args) -> Body {
    MapBody<kOperands> body = fixed;
    for (int k = 0; k < kOperands; ++k) {
      if (inputs[k] >= 0) body.operands[k] = args.floats_in(inputs[k]);
    }
    body.y = args.floats_out(0);
    return body;
  };
}

}  // namespace

absl::StatusOr<ValueId> ApplyFunction(Graph& graph, Function function,
                                      const OperandList& operands) {
  LS_TRY_ASSIGN(const Shape shape, ShapeOfResult(graph, operands));
  const auto is_value = [](const Operand& operand) { return operand.index() == 0; };
  const auto is_whole_value = [&](const Operand& operand) {
    return is_value(operand) && graph.spec(std::get<ValueId>(operand)).shape == shape;
  };
  const ValueId x = std::get<ValueId>(*std::ranges::find_if(operands, is_value));
  if (const auto affine = AsAffine(function, operands))
    return graph.Apply("affine", {x}, {{"factor", affine->first}, {"offset", affine->second}});
  if ((function == kAdd || function == kMul) && std::ranges::all_of(operands, is_whole_value))
    return graph.Apply(DefOf(function).name, {x, std::get<ValueId>(operands[1])});
  if (function == kPow && !is_value(operands[1])) {
    // PyTorch singles out the same exponents.
    const double exponent = std::get<double>(operands[1]);
    if (exponent == 1) return x;
    if (exponent == -1) return AddMapNode(graph, kDiv, {1.0, x}, shape);
    for (const auto& [known, quicker] :
         {std::pair{2.0, kSquare}, {3.0, kCube}, {0.5, kSqrt}, {-0.5, kRsqrt}}) {
      if (exponent == known) return AddMapNode(graph, quicker, {x}, shape);
    }
  }
  return AddMapNode(graph, function, operands, shape);
}

PlanOrError PlanMap(const KernelSetup& setup, int64_t width) {
  const Ints& inputs = setup.attrs.GetInts("inputs");
  const Shape& shape = setup.outputs[0].shape;
  std::map<int, Shape> channels = {{kOutput, shape}};
  for (int k = 0; k < std::ssize(inputs); ++k) {
    if (inputs[k] >= 0) channels[k] = setup.inputs[inputs[k]].shape;
  }
  const std::array bodies = {MapBodyOf<1>, MapBodyOf<2>, MapBodyOf<3>, MapBodyOf<4>};
  return KernelPlan{
      {{Walk::InRuns(AxesOf(shape, channels), width), bodies.at(inputs.size() - 1)(setup.attrs)}}};
}

void RegisterMapOps(Registry& registry) {
  OpDef def = {
      .infer = InferMap, .gradient = MapGradient, .autocast = AutocastOfMap, .is_cheap = true};
  registry.Add("outer_map", def);
  def.may_overwrite = {0};
  registry.Add("map", def);
  registry.Add("detached_map",
               OpDef{.infer = InferMap, .detaches = true, .autocast = AutocastOfMap});
}

}  // namespace general

absl::StatusOr<ValueId> Map(Graph& graph, std::string_view function,
                            std::vector<Operand> operands) {
  const auto def = std::ranges::find(general::kFunctionDefs, function, &general::FunctionDef::name);
  const bool is_activation = std::ranges::count(general::kActivationOps, function) > 0;
  if (def == general::kFunctionDefs.end() && !is_activation)
    return Invalid("there is no elementwise function '", function, "'");
  const size_t count = is_activation ? 1 : def->operands;
  if (operands.size() != count)
    return Invalid(function, " takes ", count, " operands, not ", operands.size());
  if (!is_activation) return At(function, general::ApplyFunction(graph, def->function, operands));
  LS_TRY(At(function, general::ShapeOfResult(graph, operands).status()));
  return graph.Apply(function, {std::get<ValueId>(operands[0])});
}

}  // namespace lockstep
