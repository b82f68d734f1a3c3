#include "core/state/seal.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

std::string JsonSealOf(std::string_view body) {
  return absl::StrCat("\"", kJsonSeal, "\": \"", FormatHash(HashBytes(body)), "\"\n}\n");
}

// Gives the text before the place where a seal would be.
std::string_view BodyOfJson(std::string_view text) {
  return text.substr(0, text.size() - std::min(text.size(), JsonSealOf("").size()));
}

}  // namespace

Metadata SealWeights(const NamedTensors& tensors, Metadata metadata) {
  metadata.erase(kWeightsSeal);
  metadata.try_emplace("format", "pt");  // SafetensorsFile adds it.
  Hasher hasher;
  for (const auto& [key, value] : metadata) hasher.Add(absl::StrCat(key, "=", value, "\n"));
  for (const auto& [name, view] : tensors) {
    hasher.Add(absl::StrCat(name, ":", IsFloating(view.spec.dtype) ? "f" : "i",
                            absl::StrJoin(view.spec.shape, ","), "\n"));
    hasher.Add({view.data, view.spec.bytes()});
  }
  metadata[kWeightsSeal] = FormatHash(hasher.hash());
  return metadata;
}

absl::StatusOr<NamedTensors> VerifyWeights(std::string_view file, Metadata* metadata) {
  Metadata own;
  Metadata& stored = metadata != nullptr ? *metadata : own;
  LS_TRY_ASSIGN(NamedTensors tensors, ParseSafetensors(file, &stored));
  if (!stored.contains(kWeightsSeal) || SealWeights(tensors, stored) == stored) return tensors;
  return absl::DataLossError(
      absl::StrCat("the weights do not match their checksum; restore the file or, if you changed "
                   "them on purpose, save them without the metadata key ",
                   kWeightsSeal));
}

std::string SealJson(std::string_view object) {
  const std::string body = absl::StrCat(
      absl::StripTrailingAsciiWhitespace(object.substr(0, object.rfind('}'))), ",\n  ");
  return body + JsonSealOf(body);
}

bool HasJsonSeal(std::string_view text) {
  return text.substr(BodyOfJson(text).size()).starts_with(absl::StrCat("\"", kJsonSeal, "\":"));
}

bool IsWholeJson(std::string_view text) {
  if (HasJsonSeal(text)) return text.ends_with(JsonSealOf(BodyOfJson(text)));
  // The parser takes a zero byte for the end of the text.
  return text.find('\0') == std::string_view::npos && nlohmann::json::accept(text);
}

}  // namespace lockstep
