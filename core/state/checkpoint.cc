#include "core/state/checkpoint.h"

#include <sys/stat.h>

#include <algorithm>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/state/frozen_file.h"
#include "core/state/optimizer_files.h"
#include "core/state/seal.h"
#include "core/state/weights_file.h"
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

template <typename... Parts>
absl::Status Damaged(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

absl::StatusOr<WrittenFile> WriteHashed(const fs::path& path, const WeightsFile& file) {
  Hasher hasher;
  uint64_t bytes = 0;
  LS_TRY(StreamToFile(path, [&](ByteSink write) {
    return StreamWeightsFile(file, [&](std::string_view piece) {
      hasher.Add(piece);
      bytes += piece.size();
      return write(piece);
    });
  }));
  return WrittenFile{bytes, hasher.hash()};
}

OrderedJson EntryOf(const WrittenFile& file) {
  return {{"bytes", file.bytes}, {"xxh3", FormatHash(file.hash)}};
}

absl::Status WriteListed(const fs::path& path, const WeightsFile& file, OrderedJson& list) {
  LS_TRY_ASSIGN(const WrittenFile written, WriteHashed(path, file));
  list[path.filename().string()] = EntryOf(written);
  return absl::OkStatus();
}

// This rank fetches and writes any shard that its server has not written.
absl::Status WriteShards(const fs::path& folder, const Model& model, const Snapshot& snapshot,
                         OrderedJson& list) {
  const ShardMap& map = snapshot.shards->map();
  LS_TRY_ASSIGN(auto files, snapshot.shards->HaveWritten(folder.filename()));
  for (int shard = 0; shard < map.count(); ++shard) {
    if (!files[shard]) {
      LS_TRY_ASSIGN(files[shard], WriteShardFile(folder, model, map, shard, snapshot.arena));
    }
    list[ShardFileName(map, shard)] = EntryOf(*files[shard]);
  }
  return absl::OkStatus();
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
                             const SavedProgress& progress, const Snapshot& snapshot) {
  LS_TRY_ASSIGN(const WeightsFile weights,
                Sealed(NameWeights(model, layout, snapshot.arena), metadata));
  if (mkdir(folder.c_str(), 0777) != 0) return SystemError("cannot create ", folder.string());
  OrderedJson files;
  LS_TRY(WriteListed(folder / kModelFile, weights, files));
  const WeightsFile mirrored = {MirroredOptimizerTensors(model, layout, snapshot.arena)};
  if (snapshot.shards == nullptr || !mirrored.tensors.empty())
    LS_TRY(WriteListed(folder / kOptimizerFile, mirrored, files));
  if (snapshot.shards != nullptr) LS_TRY(WriteShards(folder, model, snapshot, files));
  const std::string& job_text = provenance.job_text;
  LS_TRY(WriteFileDurably(folder / kJobFile, job_text));
  files[kJobFile] = EntryOf({job_text.size(), HashBytes(job_text)});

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

absl::StatusOr<WrittenFile> WriteShardFile(const fs::path& folder, const Model& model,
                                           const ShardMap& map, int shard,
                                           const ArenaSource& arena) {
  return WriteHashed(folder / ShardFileName(map, shard), {SlicesOfShard(model, map, shard, arena)});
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
  for (const auto& [name, entry] : files.items()) {
    if (!name.starts_with(kOptimizerFilePrefix)) continue;
    LS_TRY_ASSIGN(optimizer_[name], MapListed(folder_ / fs::path(name).filename(), files));
  }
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
  StoredOptimizer optimizer;
  for (const auto& [name, mapping] : optimizer_) {
    LS_TRY_ASSIGN(const WeightsFile part,
                  At((folder_ / name).string(), WeightsFile::Open(InputFile(mapping))));
    optimizer.Add(part.tensors);
  }
  std::map<size_t, TensorSource> moments;  // By their offsets in the arena.
  for (const OptimizerTensor& tensor : ListOptimizerTensors(model, layout)) {
    if (tensor.is_weight) continue;
    std::optional<TensorSource> found = optimizer.Find(tensor.name, tensor.spec);
    if (!found) {
      return At(
          optimizer_origin,
          Invalid("the optimizer needs '", tensor.name, "', which ", folder_.string(),
                  " lacks; keep the optimizer that it was saved with, or start a new run with "
                  "its model.safetensors as model.weights"));
    }
    moments[tensor.offset] = *std::move(found);
  }
  TensorSources unaveraged = weights;
  for (auto& [name, source] : unaveraged)
    source = optimizer.Find(name + kUnaveraged, source.spec).value_or(source);
  return [&model, &layout, weights = std::move(weights), unaveraged = std::move(unaveraged),
          moments = std::move(moments)](ArenaSink sink) {
    LS_TRY(ReadWeights(model, layout, unaveraged, kStatePort, sink));
    LS_TRY(ReadAverage(model, layout, weights, sink));
    for (const auto& [offset, source] : moments) LS_TRY(ReadInto(source, offset, sink));
    return absl::OkStatus();
  };
}

}  // namespace lockstep
