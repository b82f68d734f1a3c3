// Builds a model from a graph file: its inputs, matched to the data's by name, and its variables.
// The registry's GraphLowering adds the nodes.

#ifndef LOCKSTEP_CORE_MODEL_IMPORTED_MODEL_H_
#define LOCKSTEP_CORE_MODEL_IMPORTED_MODEL_H_

#include <functional>
#include <optional>
#include <vector>

#include "core/model/graph_file.h"
#include "core/model/layer.h"

namespace lockstep {

// The registry has this entry under kName.
struct GraphLowering {
  static constexpr std::string_view kKind = "lowering of graph files";
  static constexpr std::string_view kName = "default";

  struct Input {
    std::optional<ValueId> value;  // [N, ...], int32 or float32. If unset, the input is all zeros.
    ValueRule rule;                // The lowering narrows it for ids.
  };
  struct Request {
    const GraphFile& file;
    const LayerContext::Shared& shared;
    int64_t samples;
    std::vector<Input> inputs;  // In the file's order, as are the model's variables.
  };

  // Adds the nodes of the file's pass for the request's mode, and sets the model's output.
  std::function<absl::Status(Request&, Model&)> lower;
};

// Whether the data's `inputs` go to the model's first input, whatever their name. They do if they
// have none, or if there is no other choice.
bool TakesAnyName(const GraphFile& file, std::string_view input_name,
                  std::span<const Field> fields);

// `inputs` starts with the batch. Without `data`, the model takes its inputs in the file's order.
absl::Status AddImportedModel(Model& model, const GraphFile& file,
                              const LayerContext::Shared& shared, const Shape& inputs,
                              const ModelData* data);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_IMPORTED_MODEL_H_
