#include "core/data/tokenizer.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "absl/strings/escaping.h"
#include "core/data/tokenizer_json.h"

namespace lockstep {
namespace {

constexpr std::array kTokenizerFiles = {"added_tokens.json",
                                        "additional_chat_templates/*.jinja",
                                        "chat_template.jinja",
                                        "chat_template.json",
                                        "merges.txt",
                                        "special_tokens_map.json",
                                        "tokenizer.json",
                                        "tokenizer.model",
                                        "tokenizer_config.json",
                                        "vocab.json",
                                        "vocab.txt"};

// SentencePiece's file is the one that is not text.
bool IsBinaryFile(const std::string& name) { return name == "tokenizer.model"; }

}  // namespace

bool IsTokenizerFile(const std::string& name) {
  return std::ranges::any_of(kTokenizerFiles, [&](const char* pattern) {
    return fnmatch(pattern, name.c_str(), FNM_PATHNAME) == 0;
  });
}

nlohmann::json TokenizerToJson(const Tokenizer& tokenizer) {
  if (tokenizer.empty()) return nullptr;
  nlohmann::json json = {{"class_name", tokenizer.class_name}, {"end_ids", tokenizer.end_ids}};
  for (const auto& [name, bytes] : tokenizer.files) {
    json["files"][name] = IsBinaryFile(name) ? absl::Base64Escape(bytes) : bytes;
  }
  return json;
}

Tokenizer TokenizerFromJson(const nlohmann::json& json) {
  Tokenizer tokenizer;
  if (json.is_null()) return tokenizer;
  json.at("class_name").get_to(tokenizer.class_name);
  json.at("end_ids").get_to(tokenizer.end_ids);
  json.at("files").get_to(tokenizer.files);
  std::erase_if(tokenizer.files, [](const auto& file) {
    return !IsTokenizerFile(file.first) && file.first != "config.json";
  });
  for (auto& [name, bytes] : tokenizer.files) {
    if (IsBinaryFile(name) && !absl::Base64Unescape(std::string(bytes), &bytes)) bytes.clear();
  }
  return tokenizer;
}

}  // namespace lockstep
