// Turns the ops of a graph file into nodes. A permutation, a slice or a broadcast only changes a
// Tensor's strides. Each op then asks for its operands dense in the order that suits it, which
// costs nothing if they already are. That keeps images channels-last between convolutions, and
// attention's heads side by side.

#ifndef LOCKSTEP_OPS_IMPORTED_LOWERING_H_
#define LOCKSTEP_OPS_IMPORTED_LOWERING_H_

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "core/graph/fusion.h"
#include "core/model/imported_model.h"
#include "ops/imported/strides.h"

namespace lockstep::imported {

// A value of the file, as a view of one sample's part of a value of the graph. The batch is always
// the outermost axis of that, so no order depends on the micro-batch's size, and no random draw.
struct Tensor {
  const Shape& shape() const { return view.shape; }
  size_t rank() const { return view.shape.size(); }
  Tensor Viewed(StridedView other) const {
    Tensor viewed = *this;
    viewed.view = std::move(other);
    return viewed;
  }

  ValueId value = -1;
  StridedView view;
  bool batched = false;          // Otherwise all samples share the value.
  std::optional<double> number;  // If every element is known to be this.
};
using TensorOrError = absl::StatusOr<Tensor>;

class Lowering {
 public:
  Lowering(GraphLowering::Request& request, Model& model) : request_(request), model_(model) {}

  absl::Status Run();

  // These describe the node that is being lowered.
  const Attrs& attrs() const { return layer_.attrs; }
  const std::vector<Tensor>& inputs() const { return inputs_; }
  const Tensor& input(size_t index = 0) const { return inputs_.at(index); }
  const Shape& shape() const { return node_->shape; }
  int64_t index() const { return node_ - pass().nodes.data(); }
  // Reads the attribute `axis`, which is an axis of the first input.
  absl::StatusOr<int64_t> Axis() const;
  // Returns the variable that the node's input is, with no view between, or else null.
  const Variable* VariableAt(size_t input) const;
  bool IsFrozenByJob(const Variable& variable) const;
  // A layer that stands for the node's module.
  LayerContext AsLayer() const { return {model_, layer_, {}, request_.shared}; }

  Graph& graph() const { return model_.graph; }
  int64_t Samples(bool batched) const { return batched ? request_.samples : 1; }

  // Returns the tensor as a value [Samples(batched), its axes in `order`]. A batched tensor stays
  // batched.
  absl::StatusOr<ValueId> Dense(const Tensor& tensor, const AxisOrder& order, bool batched = false);
  // Is the reverse of Dense. `value` may have any shape with the right number of elements.
  TensorOrError Wrap(ValueId value, const Shape& shape, const AxisOrder& order, bool batched) const;
  // Returns a weight, which no sample may have its own of, as a row-major value of its shape.
  absl::StatusOr<ValueId> Weight(const Tensor& tensor);

  TensorOrError Number(double number);
  TensorOrError Reshape(const Tensor& tensor, const Shape& shape);
  TensorOrError Map(std::string_view function, const std::vector<Tensor>& operands);
  // The axes remain, with size 1.
  TensorOrError Reduce(std::string_view kind, const Tensor& tensor, const Ints& axes);

  // Returns whether the ids are certain to lie in [0, count). They are if they are a constant in
  // that range, or a whole input, which the data is then held to.
  bool LimitIds(const Tensor& ids, int64_t count);

 private:
  const GraphFile::Pass& pass() const;
  absl::Status AddLeaves();
  absl::Status AddNode(const GraphFile::Node& node);
  void Summarize(const GraphFile::Node& node);
  absl::Status SetOutput();

  GraphLowering::Request& request_;
  Model& model_;
  std::vector<Tensor> tensors_;      // By the file's numbers.
  std::vector<bool> is_summarized_;  // For each variable.
  std::map<std::tuple<ValueId, Shape, Ints, int64_t>, ValueId> copies_;

  const GraphFile::Node* node_ = nullptr;
  LayerSpec layer_;
  std::vector<Tensor> inputs_;
};

// Returns the order of the largest tensor, in which the fewest elements have to move. The tensors
// have one rank.
AxisOrder CommonOrder(const std::vector<Tensor>& tensors);
bool AnyIsBatched(const std::vector<Tensor>& tensors);
absl::Status ExpectAxes(const Tensor& tensor, size_t least, size_t most = SIZE_MAX);

// The registry's entry for an op of graph files. docs/dev/graph-files.md lists them.
struct FileOp {
  static constexpr std::string_view kKind = "op of a graph file";

  Params params;
  size_t least_inputs;
  size_t most_inputs;
  std::function<TensorOrError(Lowering&)> lower;
};

inline Param Float32Param() { return Optional(std::string(kKeepsFloat32), ParamType::kBool); }
inline Param AxisParam() { return Required("axis", ParamType::kInt, kNonNegative); }

void RegisterViews(Registry& registry);
void RegisterArithmetic(Registry& registry);
void RegisterProducts(Registry& registry);
void RegisterNorms(Registry& registry);
void RegisterImages(Registry& registry);

}  // namespace lockstep::imported

#endif  // LOCKSTEP_OPS_IMPORTED_LOWERING_H_
