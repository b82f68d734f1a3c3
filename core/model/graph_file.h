// The graph file that lockstep.from_torch writes. docs/dev/graph-files.md describes the format.
//
// It holds the model for a batch of one sample. Lockstep puts the batch in front of every value
// that depends on the inputs, so samples meet only in batch norm.

#ifndef LOCKSTEP_CORE_MODEL_GRAPH_FILE_H_
#define LOCKSTEP_CORE_MODEL_GRAPH_FILE_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/attrs.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep {

struct GraphFile {
  // The files of an exported folder.
  static constexpr const char* kName = "graph.json";
  static constexpr const char* kWeights = "model.safetensors";
  static constexpr const char* kReference = "reference.safetensors";
  static constexpr size_t kMaxBytes = 256 << 20;

  struct Input {
    std::string name;
    TensorSpec spec;  // Of one sample, without the batch axis: float32, int64 or bool.
  };
  // An entry of the model's state_dict.
  struct Tensor {
    std::string name;
    TensorSpec spec;  // float32 or int64
    bool is_parameter = false;
    bool requires_grad = false;
    Strings aliases;  // The other names of a tied tensor.
  };
  struct Constant {
    Shape shape;
    std::vector<float> values;
  };
  // Values are numbered through the inputs, the tensors, the constants and then a pass's nodes.
  struct Node {
    std::string op;
    Ints inputs;  // Earlier values.
    Attrs attrs;
    Shape shape;         // Of its result.
    std::string module;  // The path of the module that it came from.
  };
  struct Pass {
    std::vector<Node> nodes;
    int64_t output = 0;
  };

  int64_t first_tensor() const { return std::ssize(inputs); }
  int64_t first_constant() const { return first_tensor() + std::ssize(tensors); }
  int64_t first_node() const { return first_constant() + std::ssize(constants); }

  std::vector<Input> inputs;  // There is at least one.
  std::vector<Tensor> tensors;
  std::vector<Constant> constants;
  Pass training;
  Pass evaluation;

  std::string text;      // The whole file.
  std::string checksum;  // Of the text, which it thus identifies.
};

// Checks the checksum and the structure. The ops are checked when a model is built.
absl::StatusOr<std::shared_ptr<const GraphFile>> ParseGraphFile(std::string text);
// Reads the graph file in an exported folder or a run folder. Errors name the file.
absl::StatusOr<std::shared_ptr<const GraphFile>> ReadGraphFile(const std::string& folder);

// Returns `text` with the right checksum, which is its last key.
std::string WithGraphChecksum(std::string_view text);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_GRAPH_FILE_H_
