// The weights that a job names: a safetensors file, or a Hugging Face folder.

#ifndef LOCKSTEP_CORE_STATE_STORED_WEIGHTS_H_
#define LOCKSTEP_CORE_STATE_STORED_WEIGHTS_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/files/input_files.h"
#include "core/state/weights.h"

namespace lockstep {

struct FamilyDef;

class StoredWeights {
 public:
  static bool AreNamedBy(const ModelSpec& spec) {
    return !spec.weights.empty() || !spec.pretrained.empty();
  }

  // Reads only the headers. The registry must outlive the result.
  static absl::StatusOr<StoredWeights> Open(const Registry& registry, const ModelSpec& spec,
                                            InputFiles& files);

  TensorShapes Shapes() const;

  // Gives a note for the user if `model` has another number of classes than this pretrained
  // classifier.
  std::optional<std::string> DescribeNewHead(const Model& model) const;

  // A new head is drawn from the seed, and a larger vocabulary gains rows. Any other difference
  // from the model is an error.
  absl::StatusOr<HostWeights> Read(const Model& model, const StateLayout& layout,
                                   uint64_t seed) const;

 private:
  absl::Status AddFile(const std::string& path, InputFiles& files);

  std::string source_;
  const FamilyDef* family_ = nullptr;
  int64_t vocabulary_size_ = 0;
  Patterns frozen_;
  std::vector<std::shared_ptr<const Mapping>> mappings_;
  NamedTensors tensors_;  // By the model's own names for them.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_STORED_WEIGHTS_H_
