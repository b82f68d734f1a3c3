// A model and its loss as a graph, for one micro-batch size.

#ifndef LOCKSTEP_CORE_MODEL_MODEL_H_
#define LOCKSTEP_CORE_MODEL_MODEL_H_

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/base/params.h"
#include "core/graph/graph.h"
#include "core/model/column.h"
#include "core/model/loss_totals.h"
#include "core/model/model_spec.h"

namespace lockstep {

struct Initializer {
  enum class Kind { kConstant, kUniform, kNormal };

  Kind kind = Kind::kConstant;
  double scale = 0;  // The constant, the bound on either side of 0, or the standard deviation.
  std::optional<int64_t> zero_row;
};

// One of the model's tensors, with PyTorch's name and layout.
struct Variable {
  std::string name;
  TensorSpec spec;
  Initializer initializer;
  bool is_parameter = true;  // False for state, which the optimizer never changes.
  bool frozen = false;
  bool is_adapter = false;  // True for LoRA's matrices.
  ValueId value;
  // The gradient of the micro-batch's summed loss, if the variable is trained.
  std::optional<ValueId> gradient;
};

// A change of state that happens once a step, from sums over the whole global batch:
// op(statistics, variables...) gives the variables' new values, in place.
struct StateUpdate {
  std::string op;
  Attrs attrs;
  ValueId statistics;          // float64 sums over the micro-batch.
  std::vector<int> variables;  // Indices into Model::variables.
};

// With kOther, an evaluation has no figure but the loss.
enum class Task { kClassification, kRegression, kOther };
enum class Mode { kTraining, kEvaluation };

struct LayerSummary {
  std::string name;
  std::string type;
  Shape output;  // The shape of one sample.
  int64_t parameters = 0;
};

// What no weights can change about a layer's output.
struct OutputLimits {
  Bounds range;
  std::string bounded_by;     // The place and name of the layer that sets `range`, if one does.
  std::string ignores_input;  // If the output does not depend on the batch: why, and the fix.
};

using TensorShapes = std::map<std::string, Shape>;

// The graph's input for one of the data's Fields.
struct FieldInput {
  std::string name;
  ValueId value;
  std::optional<ValueRule> rule;  // What an imported model needs the values to be.
};

// A model's graph has no bound inputs and no results yet. StateLayout adds them.
struct Model {
  Graph graph;
  ValueId draw_position = -1;
  ValueId inputs = -1;
  std::string input_name;  // What an imported model calls `inputs`.
  ValueId targets = -1;
  std::vector<FieldInput> fields;  // In the data's order.
  ValueId totals = -1;
  // An evaluation has a Tally for each class if the targets are int32, and else for each column.
  int64_t num_tallies = 0;          // The same in both modes. It may be 0.
  std::optional<ValueId> tallies;   // Only in evaluation.
  std::optional<ValueId> scores;    // The output as the op of those tallies reads it.
  std::vector<Variable> variables;  // The same for every micro-batch size and mode.
  std::vector<StateUpdate> updates;
  // Maps the other names of shared variables to their own: "head.weight" to "tokens.weight".
  std::map<std::string, std::string> aliases;
  Strings linear_modules;  // The names of the linear maps, as in "model.layers.0.mlp.up_proj".
  Strings adapted;         // Those of them that have a LoRA adapter.
  ValueId output = -1;     // The last layer's output. See Activation for its layout.
  bool output_is_channels_last = false;
  std::optional<int64_t> max_positions;  // The longest sequence that the model can take.

  ValueRule input_rule;
  ValueRule target_rule;
  Task task = Task::kClassification;
  bool takes_logits = false;  // For these two, see LossNodes.
  int64_t class_axis = -1;
  OutputLimits output_limits;
  std::vector<LayerSummary> layers;
  // The name of a layer whose output for one sample depends on the others, if there is such a
  // layer.
  std::string mixes_samples;
  // The name of such a layer that cannot work on one sample alone, if there is one.
  std::string needs_several_samples;
  bool spans_ranks = false;  // Whether such layers also mix in the other ranks' samples.
  Strings notes;             // What a user should know about how this model trains.
};

// The data that a model is built for. Only its shapes and names are read.
struct ModelData {
  const Column& inputs;
  const Column& targets;
  int64_t classes;  // The number of classes that the data names, or 0.
  std::span<const Field> fields;
  std::string_view input_name;  // Empty if the data gives `inputs` no name.
};

// Errors name the layer and where it was written.
absl::StatusOr<Model> BuildModel(const Registry& registry, const ModelSpec& spec,
                                 const Component& loss, const ModelData& data,
                                 int64_t micro_batch_size, Mode mode, bool spans_ranks = false);

// Builds a model with no loss, which evaluates a batch of shape `inputs`. Sizes that training took
// from the data, such as a classifier's, come from the shapes of the `trained` tensors. An
// imported model's first input is then Model::inputs, and the others are its fields.
absl::StatusOr<Model> BuildForward(const Registry& registry, const ModelSpec& spec, Shape inputs,
                                   const TensorShapes& trained, Mode mode = Mode::kEvaluation);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_MODEL_H_
