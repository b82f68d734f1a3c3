// The weights that a job names: a safetensors file, or a Hugging Face folder.

#ifndef LOCKSTEP_CORE_STATE_STORED_WEIGHTS_H_
#define LOCKSTEP_CORE_STATE_STORED_WEIGHTS_H_

#include <map>
#include <optional>
#include <string>

#include "core/files/input_files.h"
#include "core/state/weights.h"

namespace lockstep {

struct FamilyDef;

class StoredWeights {
 public:
  static bool AreNamedBy(const ModelSpec& spec) {
    return !spec.weights.empty() || !spec.pretrained.empty();
  }

  // Reads only the headers. The registry must outlive the result. If the job `refits` a list of
  // layers to another task, the last layer with weights counts as its head.
  static absl::StatusOr<StoredWeights> Open(const Registry& registry, const ModelSpec& spec,
                                            InputFiles& files, bool refits = false);

  TensorShapes Shapes() const;

  // Gives a note for the user if the head of `model` has another number of outputs than this one.
  std::optional<std::string> DescribeNewHead(const Model& model) const;

  // A new head is drawn from the seed, and a larger vocabulary gains rows. Any other difference
  // from the model is an error, and so is a file that has changed since it was sealed or first
  // read.
  absl::StatusOr<HostWeights> Read(const Model& model, const StateLayout& layout,
                                   uint64_t seed) const;

 private:
  absl::Status AddFile(const std::string& path, InputFiles& files);
  // Adds the tensors of a file that starts with `head`, by the model's own names for them.
  absl::Status AddTensors(const std::string& path, std::string_view head, size_t file_bytes,
                          NamedTensors& tensors) const;
  // Gives the head's name if it cannot take the stored one's weights.
  std::optional<std::string> FindNewHead(const Model& model) const;

  std::string source_;
  bool refits_ = false;
  const FamilyDef* family_ = nullptr;
  int64_t vocabulary_size_ = 0;
  Patterns frozen_;
  std::map<std::string, InputFile> files_;  // By path.
  NamedTensors tensors_;                    // By the model's own names for them. They have no data.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_STORED_WEIGHTS_H_
