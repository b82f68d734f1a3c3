#include "core/state/frozen_file.h"

#include "absl/strings/strip.h"
#include "core/base/hash.h"
#include "core/base/passing_error.h"
#include "core/state/seal.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFrozenPrefix = "frozen-";
constexpr std::string_view kFrozenSuffix = ".safetensors";

}  // namespace

absl::StatusOr<std::string> FrozenSealNamedBy(const fs::path& weights) {
  LS_TRY_ASSIGN(WeightsFile file, WeightsFile::Map(weights));
  return file.metadata[kFrozenSeal];
}

std::string FrozenFileName(std::string_view seal) {
  return absl::StrCat(kFrozenPrefix, seal, kFrozenSuffix);
}

std::optional<std::string> SealInFrozenName(std::string_view name) {
  if (!absl::ConsumePrefix(&name, kFrozenPrefix) || !absl::ConsumeSuffix(&name, kFrozenSuffix) ||
      name.size() != FormatHash(0).size() ||
      name.find_first_not_of("0123456789abcdef") != std::string_view::npos) {
    return std::nullopt;
  }
  return std::string(name);
}

std::vector<fs::path> PlacesOfFrozenFile(const fs::path& path, std::string_view seal) {
  const std::string name = FrozenFileName(seal);
  if (!SealInFrozenName(name)) return {};
  std::error_code ignored;
  const fs::path given = fs::absolute(path, ignored).parent_path();
  const fs::path real = fs::weakly_canonical(path, ignored).parent_path();
  std::vector<fs::path> places;
  for (const fs::path& folder : {given, real}) {
    places.insert(places.end(), {folder / name, folder / run_file::kCheckpoints / name,
                                 folder.parent_path() / name});
  }
  return places;
}

absl::Status VerifyFrozenFile(const WeightsFile& file, std::string_view seal) {
  const auto own = file.metadata.find(kWeightsSeal);
  if (own != file.metadata.end() && own->second == seal) {
    LS_TRY_ASSIGN(const Metadata sealed, SealSources(file.tensors, file.metadata));
    if (sealed == file.metadata) return absl::OkStatus();
  }
  return absl::DataLossError(
      "the frozen weights do not match their checksum; restore the file from a copy of the run, or "
      "resume the run to write it again");
}

absl::StatusOr<WeightsFile> MapFrozenFile(const fs::path& path, std::string_view seal) {
  LS_TRY_ASSIGN(WeightsFile file, WeightsFile::Map(path));
  LS_TRY(At(path.string(), VerifyFrozenFile(file, seal)));
  return file;
}

absl::StatusOr<WeightsFile> MapWholeWeights(const fs::path& path) {
  LS_TRY_ASSIGN(WeightsFile file, WeightsFile::Map(path));
  LS_TRY(file.Verify());
  if (!file.metadata.contains(kFrozenSeal)) return file;
  const std::string seal = file.metadata.at(kFrozenSeal);
  absl::Status error = absl::NotFoundError(path.string() + " lacks a whole frozen file");
  for (const fs::path& place : PlacesOfFrozenFile(path, seal)) {
    const absl::StatusOr<WeightsFile> frozen = MapFrozenFile(place, seal);
    if (MayPass(frozen.status())) error = frozen.status();
    if (!frozen.ok()) continue;
    AddFrozenTensors(frozen->tensors, file.tensors);
    return Sealed(std::move(file.tensors));
  }
  return error;
}

void AddFrozenTensors(const TensorSources& frozen, TensorSources& weights) {
  for (const auto& [name, source] : frozen)
    weights.try_emplace(name,
                        IsFloating(source.spec.dtype) ? Converted(source, DType::kF32) : source);
}

}  // namespace lockstep
