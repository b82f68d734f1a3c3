// A value is *positional* if its memory is one run of elements for each position in turn, and a run
// depends on other positions only through causal attention. The ids are positional. A model can
// have caches if every node keeps its values so, and does the same to each run at any length.

#include "ops/generation/cacheable.h"

#include <algorithm>
#include <map>

namespace lockstep {
namespace {

struct OpRule {
  // The inputs that must be positional are the first so many. The others must not be.
  size_t inputs;
  // The op treats all indices of this axis alike, and apart. Any axis will do if it is absent.
  std::optional<size_t> axis;
};

// An op that is not listed here, such as a plugin's, is taken to mix positions.
std::optional<OpRule> RuleFor(const Node& node) {
  constexpr OpRule kElementwise = {SIZE_MAX};
  constexpr OpRule kOnRows = {1, 0};
  constexpr OpRule kOnSequences = {SIZE_MAX, 1};
  static const auto& rules = *new std::map<std::string_view, OpRule>{
      {"add", kElementwise},     {"affine", kElementwise},
      {"gelu", kElementwise},    {"gelu_tanh", kElementwise},
      {"mul", kElementwise},     {"relu", kElementwise},
      {"sigmoid", kElementwise}, {"silu", kElementwise},
      {"tanh", kElementwise},    {"embedding", kOnRows},
      {"layer_norm", kOnRows},   {"matmul", kOnRows},
      {"rms_norm", kOnRows},     {"slice_columns", kOnRows},
      {"rope", kOnSequences},    {"concat_columns", {SIZE_MAX, 0}},
      {"add_positions", {1, 1}}, {"attention", kOnSequences}};
  if (!rules.contains(node.op) || (node.op == "matmul" && node.attrs.GetBool("transpose_a")) ||
      (node.op == "attention" &&
       (!node.attrs.GetBool("is_causal") || node.attrs.GetFloat("p") > 0))) {
    return std::nullopt;
  }
  return rules.at(node.op);
}

// One value in the graph for one position, and in that for several.
struct Twins {
  ValueId one;
  ValueId several;
};

int ProducerOf(const Graph& graph, ValueId id) {
  return graph.value(graph.value(id).storage).producer;
}

class PositionTracker {
 public:
  PositionTracker(const Model& one, const Model& several)
      : one_(one.graph),
        several_(several.graph),
        length_(several_.spec(several.inputs).elements()),
        kinds_(several_.values().size(), Kind::kConstant) {
    kinds_[several.inputs] = Kind::kPositional;
  }

  // Takes the next node of both graphs, and returns whether it keeps the positions apart.
  bool Follow(const Node& of_one, const Node& node) {
    const bool counts_positions = node.op == "rotations" && node.inputs.empty();
    const Attrs attrs = counts_positions ? of_one.attrs.With("length", length_) : of_one.attrs;
    if (of_one.op != node.op || attrs.entries() != node.attrs.entries() ||
        of_one.inputs.size() != node.inputs.size()) {
      return false;
    }
    const std::optional<OpRule> rule = RuleFor(node);
    bool is_constant = !counts_positions;
    bool keeps_rule = rule || counts_positions;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Twins input = {of_one.inputs[i], node.inputs[i]};
      if (ProducerOf(one_, input.one) != ProducerOf(several_, input.several)) return false;
      is_constant &= IsConstant(input);
      keeps_rule &= rule && i < rule->inputs ? IsPositional(input, rule->axis) : IsConstant(input);
    }
    if (is_constant) return true;
    for (const ValueId output : node.outputs) kinds_[output] = Kind::kOther;
    kinds_[node.outputs.front()] = Kind::kPositional;
    return keeps_rule;
  }

  // Whether a value is positional, with its positions along `axis`.
  bool IsPositional(Twins value, std::optional<size_t> axis) const {
    Shape shape = one_.spec(value.one).shape;
    const TensorSpec& spec = several_.spec(value.several);
    if (KindOf(value) != Kind::kPositional) return false;
    if (!axis) return spec.elements() == NumElements(shape) * length_;
    if (*axis > 0 && (shape.size() != 3 || shape[0] * shape[1] != 1)) return false;
    shape[*axis] *= length_;
    return spec.shape == shape;
  }

 private:
  enum class Kind { kConstant, kPositional, kOther };

  Kind KindOf(Twins value) const { return kinds_[several_.value(value.several).storage]; }
  bool IsConstant(Twins value) const {
    return KindOf(value) == Kind::kConstant && one_.spec(value.one) == several_.spec(value.several);
  }

  const Graph& one_;
  const Graph& several_;
  int64_t length_;
  std::vector<Kind> kinds_;  // By storage.
};

}  // namespace

absl::Status CheckCacheable(const Model& one, const Model& several) {
  PositionTracker tracker(one, several);
  const std::span<const Node> of_one = one.graph.nodes();
  const std::span<const Node> nodes = several.graph.nodes();
  for (size_t i = 0; i < std::min(of_one.size(), nodes.size()); ++i) {
    if (tracker.Follow(of_one[i], nodes[i])) continue;
    const bool looks_ahead = nodes[i].op == "attention" && !nodes[i].attrs.GetBool("is_causal");
    return absl::UnimplementedError(looks_ahead
                                        ? "its attention is not causal"
                                        : "its op '" + nodes[i].op + "' may mix the positions");
  }
  if (of_one.size() == nodes.size() && !several.output_is_channels_last &&
      tracker.IsPositional({one.output, several.output}, 1)) {
    return absl::OkStatus();
  }
  return absl::UnimplementedError("its layers change with the length of the text");
}

}  // namespace lockstep
