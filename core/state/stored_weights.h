// The weights that a job names: a safetensors file or a Hugging Face folder, and perhaps a PEFT
// folder.

#ifndef LOCKSTEP_CORE_STATE_STORED_WEIGHTS_H_
#define LOCKSTEP_CORE_STATE_STORED_WEIGHTS_H_

#include <optional>
#include <string>
#include <vector>

#include "core/files/input_files.h"
#include "core/state/stored_adapters.h"
#include "core/state/weights.h"
#include "core/state/weights_file.h"

namespace lockstep {

struct FamilyDef;

class StoredWeights {
 public:
  static bool AreNamedBy(const ModelSpec& spec) {
    return !spec.weights.empty() || !spec.pretrained.empty() || !spec.adapter.empty();
  }

  // Reads only the headers. The registry must outlive the result. If the job `refits` a list of
  // layers to another task, the last layer with weights counts as its head. Adapters among the
  // weights take the place of the PEFT folder's.
  static absl::StatusOr<StoredWeights> Open(const Registry& registry, const ModelSpec& spec,
                                            InputFiles& files, bool refits = false);

  TensorShapes Shapes() const;

  // Gives a note for the user if the head of `model` has another number of outputs than this one.
  std::optional<std::string> DescribeNewHead(const Model& model) const;
  const StoredAdapters& adapters() const { return adapters_; }

  // Reads all the files, and refuses one that has changed since it was sealed or first read. Once
  // per machine is enough.
  absl::Status Verify() const;

  // Gives sources as MatchWeights does. A new head and new adapters are drawn from the seed, and a
  // larger vocabulary gains rows. Any other difference from the model is an error.
  absl::StatusOr<TensorSources> Match(const Model& model, uint64_t seed) const;

 private:
  struct File {
    std::string path;
    InputFile bytes;
    WeightsFile weights;
    std::string frozen_seal;  // Set if this is the frozen file that another names.
  };

  absl::Status OpenBase(const ModelSpec& spec, InputFiles& files);
  absl::Status OpenPeftFolder(const std::filesystem::path& folder, InputFiles& files);
  // Gives the file, and keeps it for Verify.
  absl::StatusOr<WeightsFile> OpenFile(const std::string& path, InputFiles& files,
                                       std::string frozen_seal = "");
  // Puts `published` into `tensors`, under the family's names.
  absl::Status Rename(const TensorSources& published, TensorSources& tensors) const;
  absl::Status AddFile(const std::string& path, InputFiles& files, std::string frozen_seal = "");
  absl::Status AddFrozenFile(const std::string& path, const std::string& seal, InputFiles& files);
  // Gives the head's name if it cannot take the stored one's weights.
  std::optional<std::string> FindNewHead(const Model& model) const;

  std::string source_;
  bool refits_ = false;
  const FamilyDef* family_ = nullptr;
  int64_t vocabulary_size_ = 0;
  Patterns frozen_;
  std::optional<LoraSpec> lora_;
  std::vector<File> files_;
  TensorSources tensors_;  // By the model's own names for them.
  StoredAdapters adapters_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_STORED_WEIGHTS_H_
