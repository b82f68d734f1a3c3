#include "core/train/frozen_source.h"

#include "core/state/frozen_file.h"
#include "core/state/stored_weights.h"
#include "core/train/state_files.h"

namespace lockstep {
namespace {

absl::StatusOr<TensorSources> OpenFirstWeights(const Job& job, const Model& model,
                                               InputFiles& files) {
  ModelSpec spec = job.model;
  // The checkpoint has the adapters, other than any that model.freeze matches.
  if (spec.freeze.globs.empty()) spec.adapter.clear();
  if (!StoredWeights::AreNamedBy(spec)) return DrawWeights(model, job.seed);
  LS_TRY_ASSIGN(const StoredWeights stored,
                StoredWeights::Open(model.graph.registry(), spec, files, job.data.refits));
  return stored.Match(model, job.seed);
}

}  // namespace

std::string FindFrozenSource(const Checkpoint& checkpoint) {
  const std::string& seal = checkpoint.frozen_seal();
  if (seal.empty()) return checkpoint.model_path();
  for (const std::filesystem::path& place : PlacesOfFrozenFile(checkpoint.model_path(), seal)) {
    if (MapFrozenFile(place, seal).ok()) return place;
  }
  for (const char* name : {run_file::kModel, run_file::kBest, run_file::kPreviousModel}) {
    const std::filesystem::path path = checkpoint.folder().parent_path().parent_path() / name;
    if (FrozenSealNamedBy(path).value_or("").empty() && MapWholeWeights(path).ok()) return path;
  }
  return "";
}

std::optional<std::string> DescribeLostFrozenFile(const Checkpoint& checkpoint, const Job& job) {
  const std::string& source = job.frozen_source;
  const std::string name = FrozenFileName(checkpoint.frozen_seal());
  if (checkpoint.frozen_seal().empty() || source.ends_with(name)) return std::nullopt;
  return absl::StrCat((checkpoint.folder().parent_path() / name).string(),
                      " is missing or damaged, so the same frozen weights are taken from ",
                      source.empty() ? "the job's first weights" : source,
                      ", and the run writes it again when it saves");
}

absl::StatusOr<TensorSources> OpenFrozenSource(const Job& job, const Model& model,
                                               const StateLayout& layout, InputFiles& files) {
  LS_TRY_ASSIGN(const auto noted, files.Derive("the frozen weights' source", [&](ByteSink write) {
    return write(job.frozen_source);
  }));
  const std::string path(noted->bytes());
  if (path.empty()) {
    return At(
        "the run's checkpoints folder has no whole frozen-*.safetensors, so the frozen "
        "weights must come from the job's first weights",
        OpenFirstWeights(job, model, files));
  }
  LS_TRY_ASSIGN(const InputFile file, files.Open(path));
  LS_TRY_ASSIGN(WeightsFile stored, At(path, WeightsFile::Open(file)));
  return MatchWeights(model, std::move(stored.tensors),
                      {.origin = path,
                       .advice = "resume with the model that the run was saved with",
                       .wants = [&](int variable) { return layout.IsFrozen(variable); }});
}

}  // namespace lockstep
