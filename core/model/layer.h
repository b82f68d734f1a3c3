// What layers and losses are written against.

#ifndef LOCKSTEP_CORE_MODEL_LAYER_H_
#define LOCKSTEP_CORE_MODEL_LAYER_H_

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/params.h"
#include "core/model/model.h"

namespace lockstep {

// A layer's output. Its first axis is the batch.
struct Activation {
  ValueId value;
  // The value is [N, ..., C] although the user, like PyTorch, sees [N, C, ...].
  bool channels_last = false;
};

// The shape that the user sees.
Shape VisibleShape(const Graph& graph, Activation activation);

// A layer's view of the model that it is being added to.
class LayerContext {
 public:
  LayerContext(Model& model, const LayerSpec& spec, std::vector<Activation> inputs,
               const Patterns& freeze, Mode mode, const TensorShapes* trained = nullptr)
      : model_(model),
        spec_(spec),
        inputs_(std::move(inputs)),
        freeze_(freeze),
        mode_(mode),
        trained_(trained) {}

  Graph& graph() const { return model_.graph; }
  const Attrs& attrs() const { return spec_.attrs; }
  const std::string& name() const { return spec_.name; }
  bool training() const { return mode_ == Mode::kTraining; }
  const std::vector<Activation>& inputs() const { return inputs_; }
  Activation input() const { return inputs_.front(); }
  Shape input_shape() const { return VisibleShape(graph(), input()); }

  // These add the tensor "<layer>.<suffix>".
  absl::StatusOr<ValueId> AddParameter(std::string_view suffix, Shape shape, Initializer init);
  absl::StatusOr<ValueId> AddState(std::string_view suffix, TensorSpec spec, double initial_value);
  bool IsFrozen(std::string_view suffix) const;
  // Makes "<layer>.<suffix>" another name for that parameter of the earlier layer `owner`.
  absl::StatusOr<ValueId> ShareParameter(std::string_view suffix, const Shape& shape,
                                         const std::string& owner);
  // The shape that the tensor had in training, when there is no data to infer it from.
  std::optional<Shape> TrainedShape(std::string_view suffix) const;

  // See StateUpdate. `state` holds values from AddState.
  void UpdateEachStep(std::string op, Attrs attrs, ValueId statistics,
                      const std::vector<ValueId>& state);

  // A DrawPosition, and a number that no other layer has, for random draws.
  ValueId draw_position() const { return model_.draw_position; }
  int64_t index() const { return std::ssize(model_.layers); }

  // Has the data checked for ids outside [0, count).
  void LimitIds(int64_t count, std::string explanation);
  void LimitPositions(int64_t count);

  // Has the user warned of micro-batches of one sample, and the job refused if most are.
  void NeedSeveralSamples(std::string_view reason);
  void Note(std::string note);

 private:
  std::string TensorName(std::string_view suffix) const;
  absl::StatusOr<ValueId> AddVariable(Variable variable);

  Model& model_;
  const LayerSpec& spec_;
  std::vector<Activation> inputs_;
  const Patterns& freeze_;
  Mode mode_;
  const TensorShapes* trained_;
};

// The registry's entry for a type of layer.
struct LayerDef {
  static constexpr std::string_view kKind = "layer type";
  enum class Takes { kNumbers, kIds, kEither };

  Params params;
  // Errors need not name the layer.
  std::function<absl::StatusOr<Activation>(LayerContext&)> build;
  bool joins_inputs = false;  // Takes two or more inputs rather than one.
  // If any layer takes ids, the batch's inputs are int32.
  Takes takes = Takes::kNumbers;
  // Has no `build`, but stands for `count` copies of its spec's own layers.
  bool repeats_layers = false;
};

struct LossNodes {
  ValueId targets;  // A new input, with as many elements per sample as the data has.
  ValueId totals;   // LossTotals.
  // In training: a value that holds the model's output, and the gradient of the summed loss.
  ValueId prediction;
  std::optional<ValueId> gradient;
  ValueRule target_rule;
  Task task;
};

// The registry's entry for a loss.
struct LossDef {
  static constexpr std::string_view kKind = "loss";

  Params params;
  std::function<absl::StatusOr<LossNodes>(Graph&, const Attrs&, Activation output,
                                          const Column& targets, Mode)>
      build;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_LAYER_H_
