// A static graph of ops. Shapes are inferred as nodes are added, and nodes run in that order.

#ifndef LOCKSTEP_CORE_GRAPH_GRAPH_H_
#define LOCKSTEP_CORE_GRAPH_GRAPH_H_

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/attrs.h"
#include "core/device/precision.h"
#include "core/plugin/registry.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep {

class Backward;
class Graph;
struct Node;

using ValueId = int;
using Specs = std::vector<TensorSpec>;

// Says which of an op's float32 operands may be bf16 instead, in a graph of that precision.
struct Autocast {
  size_t inputs = 0;   // The first so many inputs.
  size_t outputs = 0;  // The first so many outputs.
  // True for a product, which rounds those inputs to bf16. Any other op computes in float32, and
  // its outputs follow its inputs' type.
  bool rounds = false;

  // The attribute that such a product has when it is to round.
  static constexpr std::string_view kRounds = "rounds_to_bf16";
};

// The registry's entry for an op. It holds all that does not depend on the device.
struct OpDef {
  static constexpr std::string_view kKind = "op";

  // Checks the inputs and returns the outputs' specs.
  std::function<absl::StatusOr<Specs>(const Specs& inputs, const Attrs&)> infer;
  // Adds the nodes for the inputs' gradients. Only output 0 is differentiable; other outputs are
  // values saved for the backward pass. It is null if the op has no gradient.
  std::function<absl::Status(Backward&)> gradient;
  // Inputs whose memory output 0 may take over, when nothing else needs them. An index past the
  // op's own inputs is for an input that fusion adds.
  std::vector<int> may_overwrite;
  // Counts the multiplications and additions of the op's products, as the textbook algorithm does
  // them. It is null if the op has no products.
  std::function<double(const Specs& inputs, const Specs& outputs, const Attrs&)> flops;
  bool commutes = false;  // True if the order of the inputs does not matter.
  bool detaches = false;  // True if differentiation takes the outputs for constants.
  // True if the op gives the sum of its one float64 input over all ranks. It has no kernel: see
  // Program::Exchange.
  bool is_exchange = false;
  // Null if the op takes only float32. `infer` and `gradient` never see another type.
  std::function<Autocast(const Attrs&)> autocast;
  // True if every kernel that fuses this op with an addition lets the sum lie over its last input.
  bool adds_in_place = false;
  // Counts the bytes that a node of a lowered graph reads and writes, also if it is fused with
  // later ones. It is null if the op touches all of each operand once.
  std::function<uint64_t(const Graph&, const Node&, std::string_view device_kind)> bytes_moved;
  // True if the op, with any that are fused after it, takes about as long as a pass over its
  // operands. It may then run twice in a step: see RecomputeCheapValues.
  bool is_cheap = false;
};

// A place in memory that the caller supplies at each run: `offset` bytes into region `port`.
struct Location {
  int port = 0;
  size_t offset = 0;

  bool operator==(const Location&) const = default;
};

struct Value {
  TensorSpec spec;
  ValueId storage;    // The value that owns the memory: this one, unless it is a view.
  int producer = -1;  // The node that computes it; -1 for inputs and views.
  std::optional<Location> binding;  // Where an input is read from.
};

struct Node {
  std::string op;
  const OpDef* def;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  Attrs attrs;
  bool is_backward = false;  // True if the node was added after Graph::BeginBackward.
};

// Says which passes Lower applies to a graph.
struct GraphOptions {
  Precision precision = Precision::kFp32;
  bool recomputes = false;
};

class Graph {
 public:
  struct Result {
    ValueId value;
    Location location;
    bool adds = false;  // True if the value is added to what the location holds.
  };

  explicit Graph(const Registry& registry, GraphOptions options = {})
      : registry_(&registry), options_(options) {}

  // An input must be bound, here or later, if any result depends on it.
  ValueId Input(TensorSpec spec, std::optional<Location> location = std::nullopt);
  void Bind(ValueId input, Location location);

  // Returns the same elements under another shape. A view costs nothing at run time.
  ValueId View(ValueId id, Shape shape);

  absl::StatusOr<std::vector<ValueId>> AddNode(std::string_view op, std::vector<ValueId> inputs,
                                               Attrs attrs = {});
  // Like AddNode, but returns only output 0.
  absl::StatusOr<ValueId> Apply(std::string_view op, std::vector<ValueId> inputs, Attrs attrs = {});

  // Makes `value` a result. Only nodes that lead to a result run. Storing at an input's location
  // updates that input in place: the node must allow that, and no later node may read the input.
  void Store(ValueId value, Location location) { results_.push_back({value, location}); }
  // Like Store, but adds the value, which is float32 or float64, to what the location holds.
  void AddTo(ValueId value, Location location) { results_.push_back({value, location, true}); }
  std::vector<Result> TakeResults() { return std::exchange(results_, {}); }

  void BeginBackward() { is_in_backward_ = true; }

  // The next five are for passes, which work on a finished graph and infer nothing.

  // Removes all nodes, and returns those that lead to a result. A pass then appends its own.
  std::vector<Node> TakeLiveNodes();
  void Append(Node node);
  // Returns a value for a node that is yet to be appended.
  ValueId NewValue(TensorSpec spec) { return Input(std::move(spec)); }
  // Gives each value the type that `dtypes` has for its storage.
  void SetTypes(std::span<const DType> dtypes);
  // Merges the nodes `first` and `second` into one node, `op`, as FusedOp describes. `second` must
  // read the output 0 of `first` as its input `position`. Afterwards `second` is not live.
  void Merge(int first, int second, size_t position, std::string op);

  // Returns the nodes that lead to a result, in order.
  std::vector<int> LiveNodes() const;

  // These references are valid until the graph grows.
  const Value& value(ValueId id) const { return values_.at(id); }
  const TensorSpec& spec(ValueId id) const { return value(id).spec; }
  std::span<const Value> values() const { return values_; }
  std::span<const Node> nodes() const { return nodes_; }
  std::span<const Result> results() const { return results_; }

  Specs SpecsOf(std::span<const ValueId> ids) const;
  const Registry& registry() const { return *registry_; }
  const GraphOptions& options() const { return options_; }
  void set_options(GraphOptions options) { options_ = options; }

 private:
  ValueId NextValue() const { return static_cast<ValueId>(values_.size()); }

  const Registry* registry_;
  GraphOptions options_;
  bool is_in_backward_ = false;
  std::vector<Value> values_;
  std::vector<Node> nodes_;
  std::vector<Result> results_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_GRAPH_H_
