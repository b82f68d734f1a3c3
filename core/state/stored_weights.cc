#include "core/state/stored_weights.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "core/base/text.h"
#include "core/model/model_family.h"
#include "core/state/adapters.h"
#include "core/state/frozen_file.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWholeFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

absl::StatusOr<std::set<std::string>> ReadIndex(std::string_view text) {
  using Json = nlohmann::json;
  const auto shallow = [](int depth, Json::parse_event_t, const Json&) { return depth <= 2; };
  const Json index = Json::parse(text, shallow, /*allow_exceptions=*/false);
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    return Invalid("this is not JSON with a weight_map; download it again");
  }
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : index["weight_map"].items()) {
    if (!shard.is_string() || fs::path(shard.get<std::string>()).has_parent_path()) {
      return Invalid("the entry for '", tensor,
                     "' names no file of this folder; download it again");
    }
    shards.insert(shard.get<std::string>());
  }
  return shards;
}

// A worker has the launcher's descriptors, even if the files have gone since.
bool CanOpen(const fs::path& path, const InputFiles& files) {
  return files.descriptors().contains(path) || Exists(path);
}

absl::StatusOr<std::set<std::string>> ListWeightFiles(const fs::path& folder, InputFiles& files) {
  const auto has = [&](const fs::path& path) { return CanOpen(path, files); };
  if (has(folder / kWholeFile)) return std::set<std::string>{kWholeFile};
  if (has(folder / kIndexFile)) {
    LS_TRY_ASSIGN(const InputFile index, files.Open(folder / kIndexFile));
    LS_TRY_ASSIGN(const std::string text, index.ReadHead(index.size()));
    return At((folder / kIndexFile).string(), ReadIndex(text));
  }
  if (!has(folder)) return Invalid(folder.string(), " does not exist; download the model there");
  return Invalid(
      folder.string(), " has neither ", kWholeFile, " nor ", kIndexFile, "; ",
      has(folder / "pytorch_model.bin")
          ? "pytorch_model.bin is a pickle, so load it in PyTorch and save it as safetensors"
          : "download the model's weights there");
}

bool LacksRows(const TensorSource& table, int64_t rows) {
  const TensorSpec& spec = table.spec;
  return IsFloating(spec.dtype) && spec.shape.size() == 2 && spec.elements() > 0 &&
         spec.shape[0] < rows;
}

// Each new row is the mean of the stored ones, as in transformers' resize_token_embeddings. A new
// token then starts out no likelier than an average one.
absl::StatusOr<TensorSource> AddRows(TensorSource stored, int64_t rows) {
  const TensorSource table = Converted(std::move(stored), DType::kF32);
  const int64_t width = table.spec.shape[1];
  std::vector<double> sums(width);
  LS_TRY(ForEachPiece(table, [&](Range elements, std::string_view bytes) {
    const auto* values = reinterpret_cast<const float*>(bytes.data());
    for (int64_t i = elements.begin; i < elements.end; ++i)
      sums[i % width] += values[i - elements.begin];
    return absl::OkStatus();
  }));
  const auto read = [=](Range elements, std::string& buffer) -> absl::StatusOr<std::string_view> {
    const int64_t first_new = std::clamp(table.spec.elements(), elements.begin, elements.end);
    std::string values;
    if (first_new > elements.begin) {
      LS_TRY_ASSIGN(values, table.read({elements.begin, first_new}, buffer));
    }
    for (int64_t i = first_new; i < elements.end; ++i) {
      const auto mean =
          static_cast<float>(sums[i % width] / static_cast<double>(table.spec.shape[0]));
      values += BytesOf(std::span(&mean, 1));
    }
    return buffer = std::move(values);
  };
  return TensorSource{{DType::kF32, {rows, width}}, read};
}

}  // namespace

absl::StatusOr<StoredWeights> StoredWeights::Open(const Registry& registry, const ModelSpec& spec,
                                                  InputFiles& files, bool refits) {
  StoredWeights stored;
  stored.refits_ = refits;
  if (!spec.family.empty()) {
    LS_TRY_ASSIGN(stored.family_, At(spec.origin, registry.Find<FamilyDef>(spec.family)));
  }
  if (spec.config.Has("vocab_size")) stored.vocabulary_size_ = spec.config.GetInt("vocab_size");
  stored.frozen_ = spec.freeze;
  stored.source_ = spec.weights.empty() ? spec.pretrained : spec.weights;
  stored.lora_ = spec.lora;
  LS_TRY(stored.OpenBase(spec, files));
  if (!spec.adapter.empty() && stored.adapters_.path.empty())
    LS_TRY(stored.OpenPeftFolder(spec.adapter, files));
  return stored;
}

absl::Status StoredWeights::OpenBase(const ModelSpec& spec, InputFiles& files) {
  if (!spec.weights.empty()) return AddFile(spec.weights, files);
  if (spec.pretrained.empty()) {
    return Invalid("the adapter in ", spec.adapter, " needs the weights that it was trained on; ",
                   "name them as model.pretrained or model.weights");
  }
  LS_TRY_ASSIGN(const auto names, At(spec.origin, ListWeightFiles(spec.pretrained, files)));
  for (const std::string& name : names) LS_TRY(AddFile(fs::path(spec.pretrained) / name, files));
  return absl::OkStatus();
}

absl::Status StoredWeights::OpenPeftFolder(const fs::path& folder, InputFiles& files) {
  const std::string path = folder / peft_file::kWeights;
  if (!CanOpen(path, files)) return ExplainMissingPeftWeights(folder);
  LS_TRY_ASSIGN(const WeightsFile weights, OpenFile(path, files));
  adapters_ = {.path = path, .are_from_peft = true};
  return At(path, Rename(FromPeftNames(weights.tensors), adapters_.tensors));
}

absl::StatusOr<WeightsFile> StoredWeights::OpenFile(const std::string& path, InputFiles& files,
                                                    std::string frozen_seal) {
  LS_TRY_ASSIGN(const InputFile file, files.Open(path));
  LS_TRY_ASSIGN(WeightsFile weights, At(path, WeightsFile::Open(file)));
  files_.push_back({path, file, weights, std::move(frozen_seal)});
  return weights;
}

absl::Status StoredWeights::Rename(const TensorSources& published, TensorSources& tensors) const {
  const bool renames = family_ != nullptr && family_->tensor_name;
  for (const auto& [given, source] : published) {
    const std::optional<std::string> name = renames ? family_->tensor_name(given) : given;
    if (name && !tensors.emplace(*name, source).second)
      return Invalid("tensor '", *name, "' is stored twice; save the model again");
  }
  return absl::OkStatus();
}

absl::Status StoredWeights::AddFile(const std::string& path, InputFiles& files,
                                    std::string frozen_seal) {
  const bool is_frozen_file = !frozen_seal.empty();
  LS_TRY_ASSIGN(WeightsFile weights, OpenFile(path, files, std::move(frozen_seal)));
  if (HasPeftNames(weights.tensors)) {
    return Invalid(path, " is a PEFT adapter rather than a model's weights; name its folder as ",
                   "model.adapter");
  }
  LS_TRY(At(path, Rename(weights.tensors, tensors_)));
  for (const std::string& module : ModulesWithAdapters(tensors_)) {
    for (const std::string_view suffix : {LoraSpec::kA, LoraSpec::kB})
      adapters_.tensors.insert(tensors_.extract(absl::StrCat(module, suffix)));
    if (is_frozen_file) continue;
    adapters_.path = path;
    adapters_.scaling = weights.metadata[kLoraScaling];
  }
  if (is_frozen_file || !weights.metadata.contains(kFrozenSeal)) return absl::OkStatus();
  return AddFrozenFile(path, weights.metadata.at(kFrozenSeal), files);
}

absl::Status StoredWeights::AddFrozenFile(const std::string& path, const std::string& seal,
                                          InputFiles& files) {
  for (const fs::path& place : PlacesOfFrozenFile(path, seal)) {
    if (CanOpen(place, files)) return AddFile(place, files, seal);
  }
  return Invalid(path, " holds only the trained weights, and ", FrozenFileName(seal),
                 ", which has the frozen ones, is not near it; copy that file from the run's "
                 "checkpoints folder or, if it is lost, resume the run to write it again");
}

absl::Status StoredWeights::Verify() const {
  const auto ignore = [](std::string_view) { return absl::OkStatus(); };
  for (const File& file : files_) {
    // A first pass cannot notice a change, so it only records the hashes that all later reads
    // match.
    LS_TRY(file.bytes.Stream(0, file.bytes.size(), ignore));
    LS_TRY(At(file.path, file.frozen_seal.empty()
                             ? file.weights.Verify()
                             : VerifyFrozenFile(file.weights, file.frozen_seal)));
  }
  return absl::OkStatus();
}

TensorShapes StoredWeights::Shapes() const {
  TensorShapes shapes;
  for (const auto& [name, source] : tensors_) shapes[name] = source.spec.shape;
  return shapes;
}

std::optional<std::string> StoredWeights::FindNewHead(const Model& model) const {
  if (family_ != nullptr) {
    if (family_->head.empty()) return std::nullopt;
    const std::optional<int64_t> had = family_->CountClasses(Shapes());
    if (!had || *had == model.layers.back().output.back()) return std::nullopt;
    return family_->head;
  }
  if (!refits_ || model.variables.empty()) return std::nullopt;
  const std::string& last = model.variables.back().name;
  std::string head = last.substr(0, last.rfind('.'));
  const auto wanted = std::ranges::find(model.variables, head + ".weight", &Variable::name);
  if (wanted == model.variables.end() || !tensors_.contains(wanted->name)) return std::nullopt;
  // A weight's first axis counts its layer's outputs.
  const Shape& had = tensors_.at(wanted->name).spec.shape;
  const Shape& has = wanted->spec.shape;
  if (had.size() < 2 || has.size() < 2 || had == has || SampleOf(had) != SampleOf(has))
    return std::nullopt;
  return head;
}

std::optional<std::string> StoredWeights::DescribeNewHead(const Model& model) const {
  const std::optional<std::string> head = FindNewHead(model);
  if (!head) return std::nullopt;
  if (family_ == nullptr) {
    return absl::StrCat("layer '", *head, "' has another number of outputs than in ", source_,
                        ", so it is replaced by an untrained one");
  }
  return absl::StrCat("the pretrained model has ", FormatCount(*family_->CountClasses(Shapes())),
                      " classes and this job has ", FormatCount(model.layers.back().output.back()),
                      ", so its head '", *head, "' is replaced by an untrained one");
}

absl::StatusOr<TensorSources> StoredWeights::Match(const Model& model, uint64_t seed) const {
  MatchOptions options = {.origin = source_, .seed = seed};
  if (family_ != nullptr) {
    options.advice = "check model.config and the shape of the data, or choose other weights";
  }
  if (const auto head = FindNewHead(model)) {
    if (lora_) {
      return At(lora_->origin,
                Invalid(*DescribeNewHead(model), ", which LoRA would freeze; use model.freeze in ",
                        "place of model.lora"));
    }
    options.drawn = {*head + ".weight", *head + ".bias"};
  }
  TensorSources tensors = tensors_;
  for (const std::string& name : family_ != nullptr ? family_->token_tables : Strings()) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || !LacksRows(found->second, vocabulary_size_)) continue;
    if (lora_) {
      return At(lora_->origin,
                Invalid("LoRA freezes '", name, "', so the tokens that vocab_size adds could not ",
                        "be learned; keep the model's ", FormatCount(found->second.spec.shape[0]),
                        " tokens, or train without model.lora"));
    }
    if (Matches(frozen_, name)) {
      return At(frozen_.origin, Invalid("'", name,
                                        "' is frozen, so the tokens that vocab_size adds "
                                        "could not be learned; take it out of model.freeze"));
    }
    LS_TRY_ASSIGN(found->second, AddRows(found->second, vocabulary_size_));
  }
  LS_TRY(adapters_.AddTo(model, lora_, tensors, options.drawn));
  return MatchWeights(model, std::move(tensors), options);
}

}  // namespace lockstep
