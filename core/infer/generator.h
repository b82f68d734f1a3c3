#ifndef LOCKSTEP_CORE_INFER_GENERATOR_H_
#define LOCKSTEP_CORE_INFER_GENERATOR_H_

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/infer/generation_pass.h"
#include "core/infer/predictor.h"

namespace lockstep {

// Gives a language model's scores for the token that follows a text. It keeps the keys and values
// of the last text, and computes only the positions from which the next one differs. The host's
// processor computes in float32, and any other device in the job's precision.
class Generator {
 public:
  struct Options {
    std::string device;  // A DeviceDef in the registry.
    int threads = 1;
  };

  // Refuses a model that cannot be a language model, without reading its weights.
  static absl::Status CheckTakesIds(const ModelSpec& spec);

  // Loads the model as LoadedModel::Create does.
  static absl::StatusOr<std::unique_ptr<Generator>> Create(const Registry& registry, const Job& job,
                                                           const Options& options);
  ~Generator() { loaded_->Drain(); }

  const LoadedModel& loaded() const { return *loaded_; }
  // If this is an error, it says why each call has to compute the whole text.
  const absl::Status& caching() const { return caching_; }
  // The number of tokens that all calls have computed.
  int64_t computed() const { return computed_; }
  // The bytes that the model takes on its device: the weights, and then the caches.
  size_t weights_bytes() const { return loaded_->weights().size(); }
  size_t cache_bytes() const;

  // Returns a score for each token, valid until the next call. `text` must not be empty. Ids that
  // are out of range and a text that is too long are INVALID_ARGUMENT, and scores that are not
  // finite are OUT_OF_RANGE. It asks `gives_up` between chunks of the text, and is then CANCELLED.
  absl::StatusOr<std::span<const float>> Next(
      std::span<const int32_t> text, absl::FunctionRef<bool()> gives_up = [] { return false; });

 private:
  Generator(std::shared_ptr<LoadedModel> loaded, const GenerationPass& pass)
      : loaded_(std::move(loaded)), pass_(pass), predictor_(loaded_) {}

  void Reserve(int64_t positions);
  absl::Status GrowCache(size_t index, size_t bytes);
  absl::Status Prepare(int64_t length);
  absl::Status Extend(std::span<const int32_t> chunk);

  std::shared_ptr<LoadedModel> loaded_;
  const GenerationPass& pass_;
  absl::Status caching_;
  Predictor predictor_;  // For a model that cannot have caches.
  int64_t max_positions_ = 0;
  int64_t computed_ = 0;
  std::vector<float> scores_;

  std::vector<int32_t> held_;  // The tokens that the caches hold.
  int64_t capacity_ = 0;
  // By the length of their chunks. Only the one for a single token computes scores.
  std::map<int64_t, Program> programs_;
  std::vector<Region> caches_;
  Region batch_;
  Region output_;
  Buffer workspace_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_INFER_GENERATOR_H_
