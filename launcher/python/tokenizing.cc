#include "launcher/python/tokenizing.h"

#include <iostream>

#include "absl/strings/escaping.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "launcher/python/content_cache.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;

absl::StatusOr<uint64_t> KeyOfIds(const Tokenizer& tokenizer, std::span<const NamedText> texts) {
  LS_TRY_ASSIGN(Python python, Python::Start());
  LS_TRY_ASSIGN(const std::string code, python.Call<std::string>("identify_code", Json::object()));
  Hasher hasher;
  const auto add = [&](std::string_view bytes) {
    hasher.Add(absl::StrCat(bytes.size(), ":"));
    hasher.Add(bytes);
  };
  add(code);
  add(absl::StrCat(tokenizer.files.size()));
  for (const auto& [name, bytes] : tokenizer.files) {
    add(name);
    add(bytes);
  }
  for (const NamedText& text : texts) add(text.bytes);
  return hasher.hash();
}

// Python reads a copy of the texts, so it sees unpacked files, and the bytes that the key is of.
absl::StatusOr<std::shared_ptr<Mapping>> ComputeIds(const Tokenizer& tokenizer,
                                                    std::span<const NamedText> texts) {
  Json listed = Json::array();
  uint64_t total = 0;
  for (const auto& [name, bytes] : texts) {
    listed.push_back(Json::array({name, bytes.size()}));
    total += bytes.size();
  }
  LS_TRY_ASSIGN(const Fd source, WriteScratchFile([&](ByteSink write) {
                  for (const NamedText& text : texts) LS_TRY(write(text.bytes));
                  return absl::OkStatus();
                }));
  LS_TRY_ASSIGN(const Fd target, WriteScratchFile([](ByteSink) { return absl::OkStatus(); }));
  LS_TRY_ASSIGN(Python python, StartTokenizer(tokenizer, {source.get(), target.get()}));
  std::cerr << "Tokenizing " << FormatBytes(total) << " of text\n";
  const Json arguments = {{"texts", listed}, {"source", source.get()}, {"target", target.get()}};
  LS_TRY(python.Call("tokenize_texts", arguments).status());
  return Mapping::Create(target, Mapping::Access::kRead);
}

}  // namespace

absl::StatusOr<Python> StartTokenizer(const Tokenizer& tokenizer, std::vector<int> inherited) {
  Json files = Json::object();
  for (const auto& [name, bytes] : tokenizer.files) files[name] = absl::Base64Escape(bytes);
  LS_TRY_ASSIGN(Python python, Python::Start(std::move(inherited)));
  LS_TRY(python.Call("load_tokenizer", {{"files", files}}).status());
  return python;
}

absl::Status TokenizeInPython(const Tokenizer& tokenizer, std::span<const NamedText> texts,
                              ByteSink write) {
  LS_TRY_ASSIGN(const uint64_t key, KeyOfIds(tokenizer, texts));
  return WriteCached(key, [&] { return ComputeIds(tokenizer, texts); }, write);
}

}  // namespace lockstep
