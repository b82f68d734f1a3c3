#include "core/state/checkpoint.h"

#include <sys/stat.h>

#include <algorithm>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/state/frozen_file.h"
#include "core/state/seal.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using OrderedJson = nlohmann::ordered_json;

constexpr const char* kFormat = "lockstep-checkpoint";
constexpr const char* kManifestFile = "manifest.json";
constexpr const char* kModelFile = "model.safetensors";
constexpr const char* kOptimizerFile = "optimizer.safetensors";
constexpr const char* kJobFile = "job.yaml";
// If the model's file holds the weights' average, the optimizer's holds the weights themselves,
// under their names with this ending.
constexpr const char* kUnaveraged = ".unaveraged";

template <typename... Parts>
absl::Status Damaged(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

// Calls `visit` with the name, spec and offset in the arena of each of the optimizer's tensors.
template <typename Visit>
absl::Status ForEachOptimizerTensor(const Model& model, const StateLayout& layout, Visit visit) {
  const Strings& kinds = layout.optimizer_state();
  for (int kind = 0; kind < std::ssize(kinds); ++kind) {
    for (const int index : layout.trained()) {
      const Variable& variable = model.variables[index];
      LS_TRY(visit(absl::StrCat(variable.name, ".", kinds[kind]), variable.spec,
                   layout.OptimizerState(kind, index).offset));
    }
  }
  return absl::OkStatus();
}

absl::Status WriteListed(const fs::path& path, std::span<const std::string_view> pieces,
                         OrderedJson& list) {
  Hasher hasher;
  size_t bytes = 0;
  for (const std::string_view piece : pieces) {
    hasher.Add(piece);
    bytes += piece.size();
  }
  list[path.filename().string()] = {{"bytes", bytes}, {"xxh3", FormatHash(hasher.hash())}};
  return WriteFileDurably(path, pieces);
}

// A file that is there but cannot be read just now is not damaged.
absl::StatusOr<std::shared_ptr<Mapping>> MapPart(const fs::path& path) {
  auto file = MapForReading(path);
  if (absl::IsNotFound(file.status())) return Damaged(path.filename().string(), " is missing");
  return file;
}

absl::StatusOr<std::shared_ptr<Mapping>> MapListed(const fs::path& path, const OrderedJson& list) {
  const std::string name = path.filename();
  const size_t expected = list.at(name).at("bytes");
  LS_TRY_ASSIGN(auto file, MapPart(path));
  if (file->bytes().size() != expected) {
    return Damaged(name, " has ", Plural(file->bytes().size(), "byte"), " rather than ",
                   FormatCount(expected));
  }
  Hasher hasher;
  LS_TRY(InputFile(file).Stream(0, expected, [&](std::string_view part) {
    hasher.Add(part);
    return absl::OkStatus();
  }));
  if (list.at(name).at("xxh3") != FormatHash(hasher.hash())) {
    return Damaged(name, " does not match its checksum");
  }
  return file;
}

}  // namespace

absl::Status WriteCheckpoint(const fs::path& folder, const Model& model, const StateLayout& layout,
                             const Metadata& metadata, const Provenance& provenance,
                             const SavedProgress& progress, std::span<const char> arena) {
  LS_TRY_ASSIGN(const NamedTensors weights, NameWeights(model, layout, arena));
  NamedTensors optimizer;
  LS_TRY(ForEachOptimizerTensor(
      model, layout, [&](const std::string& name, const TensorSpec& spec, size_t offset) {
        optimizer[name] = {spec, arena.data() + offset};
        return absl::OkStatus();
      }));
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    if (!layout.IsAveraged(i)) continue;
    const Variable& variable = model.variables[i];
    optimizer[variable.name + kUnaveraged] = {variable.spec,
                                              arena.data() + layout.Weight(i).offset};
  }

  if (mkdir(folder.c_str(), 0777) != 0) return SystemError("cannot create ", folder.string());
  OrderedJson files;
  LS_TRY(WriteListed(folder / kModelFile,
                     SafetensorsFile(weights, SealWeights(weights, metadata)).pieces(), files));
  LS_TRY(WriteListed(folder / kOptimizerFile, SafetensorsFile(optimizer).pieces(), files));
  const std::string_view job_text = provenance.job_text;
  LS_TRY(WriteListed(folder / kJobFile, {&job_text, 1}, files));

  const DataPosition& data = progress.position;
  const auto frozen = metadata.find(kFrozenSeal);
  OrderedJson manifest = {{"format", kFormat},
                          {"version", Checkpoint::kVersion},
                          {"run", provenance.run},
                          {"step", data.steps},
                          {"skipped_steps", progress.skipped_steps},
                          {"position", {{"epoch", data.epoch}, {"samples", data.samples}}},
                          {"evaluated", progress.evaluated},
                          {"schedule", {{"total_steps", progress.schedule_steps}}},
                          {"groups_follow_ranks", progress.groups_follow_ranks},
                          {"fingerprints", provenance.fingerprints},
                          {"platform", provenance.platform},
                          {"frozen", frozen != metadata.end() ? frozen->second : ""},
                          {"files", files}};
  if (const Plateau& plateau = progress.plateau; !progress.plateau_rule.empty()) {
    manifest["early_stopping"] = {{"rule", progress.plateau_rule},
                                  {"best_step", plateau.best_step},
                                  {"best", plateau.best},
                                  {"evaluations", plateau.evaluations},
                                  {"last_step", plateau.last_step}};
  }
  const std::string text =
      manifest.dump(2, ' ', /*ensure_ascii=*/true, OrderedJson::error_handler_t::replace);
  LS_TRY(WriteFileDurably(folder / kManifestFile, SealJson(text)));
  SyncFolder(folder);
  return absl::OkStatus();
}

bool Checkpoint::IsOurs(const fs::path& folder) {
  const auto manifest = MapPart(folder / kManifestFile);
  return manifest.ok() && (*manifest)->bytes().find(kFormat) != std::string_view::npos;
}

std::optional<std::string> Checkpoint::FrozenSealIn(const fs::path& folder) {
  const auto manifest = MapPart(folder / kManifestFile);
  if (!manifest.ok() || !HasJsonSeal((*manifest)->bytes()) || !IsWholeJson((*manifest)->bytes()))
    return std::nullopt;
  try {
    return OrderedJson::parse((*manifest)->bytes()).value("frozen", "");
  } catch (const OrderedJson::exception&) {
    return std::nullopt;
  }
}

absl::StatusOr<Checkpoint> Checkpoint::Open(const fs::path& folder) {
  Checkpoint checkpoint;
  checkpoint.folder_ = folder;
  LS_TRY_ASSIGN(const auto manifest, MapPart(folder / kManifestFile));
  try {
    LS_TRY(checkpoint.ReadFiles(manifest->bytes()));
  } catch (const OrderedJson::exception&) {
    return Damaged(kManifestFile, " cannot be parsed");
  }
  return checkpoint;
}

absl::Status Checkpoint::ReadFiles(std::string_view manifest_text) {
  // Every version ends in this seal, so a damaged version number is not taken for a newer format.
  if (!HasJsonSeal(manifest_text) || !IsWholeJson(manifest_text)) {
    return Damaged(kManifestFile, " does not match its checksum");
  }
  const OrderedJson manifest = OrderedJson::parse(manifest_text);
  if (const int64_t version = manifest.at("version"); version > kVersion) {
    return absl::UnimplementedError(absl::StrCat(folder_.string(), " has format version ", version,
                                                 ", and this Lockstep reads up to ", kVersion,
                                                 "; resume it with a newer one"));
  }
  const OrderedJson& files = manifest.at("files");
  LS_TRY_ASSIGN(model_, MapListed(folder_ / kModelFile, files));
  LS_TRY_ASSIGN(optimizer_, MapListed(folder_ / kOptimizerFile, files));
  LS_TRY_ASSIGN(const auto job, MapListed(folder_ / kJobFile, files));
  provenance_ = {manifest.at("run"), std::string(job->bytes()), manifest.at("fingerprints"),
                 manifest.at("platform")};
  frozen_seal_ = manifest.value("frozen", "");
  progress_.position = {manifest.at("step"), manifest.at("position").at("epoch"),
                        manifest.at("position").at("samples")};
  progress_.skipped_steps = manifest.value("skipped_steps", int64_t{0});
  progress_.evaluated = manifest.at("evaluated");
  progress_.schedule_steps = manifest.at("schedule").at("total_steps");
  progress_.groups_follow_ranks =
      manifest.at("version") == 1 || manifest.at("groups_follow_ranks").get<bool>();
  if (manifest.contains("early_stopping")) {
    const OrderedJson& saved = manifest.at("early_stopping");
    progress_.plateau_rule = saved.at("rule");
    progress_.plateau = {saved.at("best_step"), saved.at("best"), saved.at("evaluations"),
                         saved.at("last_step")};
  }
  return absl::OkStatus();
}

fs::path Checkpoint::model_path() const { return folder_ / kModelFile; }

bool Checkpoint::IsPartOf(std::string_view final_model) const {
  if (frozen_seal_.empty()) return model_->bytes() == final_model;
  const absl::StatusOr<NamedTensors> part = ParseSafetensors(model_->bytes());
  const absl::StatusOr<NamedTensors> whole = ParseSafetensors(final_model);
  if (!part.ok() || !whole.ok()) return false;
  const auto bytes = [](const TensorView& view) {
    return std::string_view(view.data, view.spec.bytes());
  };
  return std::ranges::all_of(*part, [&](const auto& entry) {
    return whole->contains(entry.first) && bytes(whole->at(entry.first)) == bytes(entry.second);
  });
}

absl::Status Checkpoint::CheckFrozen(const Model& model, const StateLayout& layout,
                                     FrozenWeights& frozen, const TensorSources& stored) const {
  LS_TRY(frozen.Scan());
  if (frozen_seal_ == frozen.seal()) return absl::OkStatus();
  if (!frozen_seal_.empty()) {
    return Invalid(folder_.string(), " needs its frozen weights, but ",
                   (folder_.parent_path() / FrozenFileName(frozen_seal_)).string(),
                   " is missing or damaged, and this job's are others; restore that file, or name ",
                   "the weights and the seed that the run started from, and move away any ",
                   "model.safetensors or best.safetensors that the run did not write");
  }
  LS_TRY_ASSIGN(const TensorSources own,
                MatchWeights(model, stored, {.origin = model_path(), .wants = [&](int variable) {
                                               return layout.IsFrozen(variable);
                                             }}));
  LS_TRY_ASSIGN(const bool are_equal, frozen.Equals(own));
  if (are_equal) return absl::OkStatus();
  return Invalid(folder_.string(),
                 " has other frozen weights than this job has loaded; resume the ", "run again");
}

absl::StatusOr<ArenaReader> Checkpoint::ReadArena(const Model& model, const StateLayout& layout,
                                                  FrozenWeights& frozen,
                                                  const std::string& optimizer_origin) const {
  LS_TRY_ASSIGN(const WeightsFile file,
                At(model_path().string(), WeightsFile::Open(InputFile(model_))));
  LS_TRY_ASSIGN(
      TensorSources weights,
      MatchWeights(model, file.tensors, {.origin = model_path(), .wants = [&](int variable) {
                                           return !layout.IsFrozen(variable);
                                         }}));
  LS_TRY(CheckFrozen(model, layout, frozen, file.tensors));
  LS_TRY_ASSIGN(const WeightsFile optimizer,
                At((folder_ / kOptimizerFile).string(), WeightsFile::Open(InputFile(optimizer_))));
  std::map<size_t, TensorSource> moments;  // By their offsets in the arena.
  LS_TRY(ForEachOptimizerTensor(
      model, layout, [&](const std::string& name, const TensorSpec& spec, size_t offset) {
        const auto found = optimizer.tensors.find(name);
        if (found == optimizer.tensors.end() || found->second.spec != spec) {
          return At(
              optimizer_origin,
              Invalid("the optimizer needs '", name, "', which ", folder_.string(),
                      " lacks; keep the optimizer that it was saved with, or start a new run with "
                      "its model.safetensors as model.weights"));
        }
        moments[offset] = found->second;
        return absl::OkStatus();
      }));
  TensorSources unaveraged = weights;
  for (auto& [name, source] : unaveraged) {
    const auto found = optimizer.tensors.find(name + kUnaveraged);
    if (found != optimizer.tensors.end() && found->second.spec == source.spec)
      source = found->second;
  }
  return [&model, &layout, weights = std::move(weights), unaveraged = std::move(unaveraged),
          moments = std::move(moments)](ArenaSink sink) {
    LS_TRY(ReadWeights(model, layout, unaveraged, kStatePort, sink));
    LS_TRY(ReadAverage(model, layout, weights, sink));
    for (const auto& [offset, source] : moments) LS_TRY(ReadInto(source, offset, sink));
    return absl::OkStatus();
  };
}

}  // namespace lockstep
