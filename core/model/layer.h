// The interfaces for writing layers and losses.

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
  // What all of a model's layers are built with.
  struct Shared {
    Patterns freeze;
    std::optional<LoraSpec> lora;  // It has its target modules.
    Mode mode;
    const TensorShapes* trained = nullptr;
  };
  // The two matrices of a LoRA adapter.
  struct Adapter {
    std::string module;
    ValueId a;
    ValueId b;
    const LoraSpec* spec;
  };

  LayerContext(Model& model, const LayerSpec& spec, std::vector<Activation> inputs,
               const Shared& shared)
      : model_(model), spec_(spec), inputs_(std::move(inputs)), shared_(shared) {}

  Graph& graph() const { return model_.graph; }
  const Attrs& attrs() const { return spec_.attrs; }
  const std::string& name() const { return spec_.name; }
  bool training() const { return shared_.mode == Mode::kTraining; }
  const std::vector<Activation>& inputs() const { return inputs_; }
  Activation input() const { return inputs_.front(); }
  Shape input_shape() const { return VisibleShape(graph(), input()); }
  // Returns the batch's Field of this name, if the data has one.
  std::optional<ValueId> FindField(std::string_view name) const;

  // Both add the tensor "<layer>.<suffix>". State is saved with the weights, but the optimizer does
  // not change it. Its dtype must be float32 or int64.
  absl::StatusOr<ValueId> AddParameter(std::string_view suffix, Shape shape, Initializer init);
  absl::StatusOr<ValueId> AddState(std::string_view suffix, TensorSpec spec, double initial_value);
  bool IsFrozen(std::string_view suffix) const;
  // Makes "<layer>.<suffix>" another name for that parameter of the earlier layer `owner`.
  absl::StatusOr<ValueId> ShareParameter(std::string_view suffix, const Shape& shape,
                                         const std::string& owner);
  // Returns the shape that the tensor had in training. It is known only in a model that is built
  // without data, by BuildForward.
  std::optional<Shape> TrainedShape(std::string_view suffix) const;

  // Declares a linear map whose tensors' suffixes start with `prefix`, which is empty or ends in a
  // dot. If it is one of LoRA's targets, this adds its adapter.
  absl::StatusOr<std::optional<Adapter>> AddLinearModule(std::string_view prefix, int64_t in,
                                                         int64_t out);

  // Adds a StateUpdate to the model. `state` holds values from AddState.
  void UpdateEachStep(std::string op, Attrs attrs, ValueId statistics,
                      const std::vector<ValueId>& state);

  // Random draws may depend on the DrawPosition and on the index, which is unique to this layer.
  ValueId draw_position() const { return model_.draw_position; }
  int64_t index() const { return std::ssize(model_.layers); }

  // Requires the ids in the data to lie in [0, count). `explanation` goes into the error.
  void LimitIds(int64_t count, std::string explanation);
  void LimitPositions(int64_t count);

  // Declares that one sample's output depends on the others, so that the batch must be divided in
  // the same way on any number of ranks. `needs_several` says that the layer cannot work on one
  // sample.
  void MixSamples(bool needs_several);
  // If true, a layer that mixes samples must also take in those of the other ranks, by adding up
  // its statistics with the op sum_over_ranks.
  bool spans_ranks() const { return model_.spans_ranks; }

  void Note(std::string note);
  // Declares that, with these settings, the layer's output does not depend on its input. `why` ends
  // with the fix. Training is refused if the model's output then does not depend on the batch.
  void IgnoreInput(std::string why) { ignores_input_ = std::move(why); }
  const std::string& ignores_input() const { return ignores_input_; }

 private:
  std::string TensorName(std::string_view suffix) const;
  absl::StatusOr<ValueId> AddVariable(Variable variable);

  Model& model_;
  const LayerSpec& spec_;
  std::vector<Activation> inputs_;
  const Shared& shared_;
  std::string ignores_input_;
};

// The registry's entry for a type of layer.
struct LayerDef {
  static constexpr std::string_view kKind = "layer type";
  enum class Takes { kNumbers, kIds, kEither };

  Params params;
  // Adds the layer to the model. Its errors need not name the layer.
  std::function<absl::StatusOr<Activation>(LayerContext&)> build;
  bool joins_inputs = false;  // True if the layer takes two or more inputs rather than one.
  // If any layer takes ids, the batch's inputs are int32.
  Takes takes = Takes::kNumbers;
  // True for a block, which has no `build` and stands for `count` copies of its spec's own layers.
  bool repeats_layers = false;
  // The values that the output can take. Training is refused if the model's cannot suit the loss.
  Bounds range;
  bool keeps_range = false;  // True if the layer only moves, picks or averages its inputs' values.
};

struct LossNodes {
  ValueId targets;  // A new input, with as many elements per sample as the data has.
  ValueId totals;   // The micro-batch's LossTotals.
  // `prediction` holds the model's output, in the order that the user sees. In training, `gradient`
  // is the gradient of the summed loss with respect to it.
  ValueId prediction;
  std::optional<ValueId> gradient;
  ValueRule target_rule;
  Task task;
  // True if the loss applies a softmax to the output, for int32 targets, or else a sigmoid.
  bool takes_logits = false;
  // For int32 targets, the output's axis that counts the classes: -1, or 1. With 1, `prediction`
  // has that axis last.
  int64_t class_axis = -1;
};

// Names the ops that give an evaluation's tallies. The registry has this entry under kName.
struct TallyOps {
  static constexpr std::string_view kKind = "set of tally ops";
  static constexpr std::string_view kName = "default";

  // (scores [N, P, C], int32 classes [N, P]) -> C tallies. The first of the highest scores is the
  // prediction. It skips targets that are no class, or that equal the attribute `ignore_index`.
  std::string classes;
  std::string columns;  // (predictions [N, C, P], targets [N, C, P]) -> C tallies.
};

// The registry's entry for a loss.
struct LossDef {
  static constexpr std::string_view kKind = "loss";

  Params params;
  std::function<absl::StatusOr<LossNodes>(Graph&, const Attrs&, Activation output,
                                          const Column& targets, Mode)>
      build;
  bool needs_targets = true;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_LAYER_H_
