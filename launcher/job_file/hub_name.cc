#include "launcher/job_file/hub_name.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRepositoryPrefix = "models--";

bool IsCommit(std::string_view text) {
  const auto is_digit = [](char c) { return absl::ascii_isdigit(c) || (c >= 'a' && c <= 'f'); };
  return text.size() == 40 && std::ranges::all_of(text, is_digit);
}

// Whether `text` is up to `most` of the Hub's words, joined by slashes. None can lead out of a
// folder.
bool IsHubPath(std::string_view text, size_t most) {
  const auto is_edge = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  const auto is_inner = [&](char c) { return is_edge(c) || c == '-' || c == '.'; };
  const auto is_word = [&](const std::string& word) {
    return !word.empty() && is_edge(word.front()) && is_edge(word.back()) &&
           std::ranges::all_of(word, is_inner);
  };
  const Strings words = absl::StrSplit(text, '/');
  return words.size() <= most && std::ranges::all_of(words, is_word);
}

}  // namespace

std::optional<HubName> HubName::Parse(std::string_view text) {
  Strings parts = absl::StrSplit(text, '@');
  HubName parsed = {.name = parts.front()};
  if (parts.size() > 1 && IsCommit(parts.back())) {
    parsed.commit = parts.back();
    parts.pop_back();
  }
  if (parts.size() > 2 || !IsHubPath(parsed.name, 2) || absl::StrContains(parsed.name, "--") ||
      (parts.size() == 2 && !IsHubPath(parts[1], SIZE_MAX))) {
    return std::nullopt;
  }
  if (parts.size() == 2 && parts[1] != "main") parsed.branch = parts[1];
  return parsed;
}

std::optional<HubName> HubName::ParsePinned(std::string_view text) {
  std::optional<HubName> parsed = Parse(text);
  if (parsed && parsed->commit.empty()) parsed.reset();
  return parsed;
}

std::optional<HubName> HubName::OfFolder(const fs::path& folder) {
  const std::string repository = folder.parent_path().parent_path().filename();
  if (folder.parent_path().filename() != "snapshots" || !repository.starts_with(kRepositoryPrefix))
    return std::nullopt;
  return ParsePinned(
      absl::StrCat(absl::StrReplaceAll(repository.substr(kRepositoryPrefix.size()), {{"--", "/"}}),
                   "@", folder.filename().string()));
}

std::string HubName::Format() const {
  return absl::StrCat(name, branch.empty() ? "" : "@", branch, commit.empty() ? "" : "@", commit);
}

fs::path HubName::Folder() const {
  return HubCache() / absl::StrCat(kRepositoryPrefix, absl::StrReplaceAll(name, {{"/", "--"}})) /
         "snapshots" / commit;
}

fs::path HubCache() {
  fs::path cache = ".cache/huggingface/hub";
  for (const auto& [variable, inner] : {std::pair{"HF_HUB_CACHE", ""},
                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                        {"HF_HOME", "hub"},
                                        {"XDG_CACHE_HOME", "huggingface/hub"},
                                        {"HOME", ".cache/huggingface/hub"}}) {
    const char* value = std::getenv(variable);
    if (value == nullptr || *value == '\0') continue;
    cache = fs::path(ExpandPath(value).value_or(value)) / inner;
    break;
  }
  std::error_code ignored;
  return fs::absolute(cache, ignored);
}

std::string DescribeFolder(const std::string& folder) {
  const std::optional<HubName> name = HubName::OfFolder(folder);
  return name ? name->Format() : folder;
}

absl::StatusOr<std::string> ReadFolder(const Section& section, const std::string& key) {
  YamlNode* node = section.Get(key);
  if (node == nullptr) return "";
  if (const auto pinned = HubName::ParsePinned(node->text)) return pinned->Folder().string();
  const Param param = Optional(key, ParamType::kPath);
  LS_TRY_ASSIGN(const Attr path, ReadValue(param, *node));
  node->text = WriteValue(param, path).text;
  return std::get<std::string>(path);
}

}  // namespace lockstep
