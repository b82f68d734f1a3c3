#include "launcher/python/tokenizing.h"

#include <iostream>

#include "absl/strings/escaping.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "launcher/python/content_cache.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;

void AddPart(Hasher& hasher, std::string_view bytes) {
  hasher.Add(absl::StrCat(bytes.size(), ":"));
  hasher.Add(bytes);
}

// Begins the cache's key for what a method of the package makes of a tokenizer.
absl::StatusOr<Hasher> BeginKey(const Tokenizer& tokenizer, std::string_view method) {
  LS_TRY_ASSIGN(Python python, Python::Start());
  LS_TRY_ASSIGN(const std::string code, python.Call<std::string>("identify_code", Json::object()));
  Hasher hasher;
  AddPart(hasher, code);
  AddPart(hasher, method);
  AddPart(hasher, absl::StrCat(tokenizer.files.size()));
  for (const auto& [name, bytes] : tokenizer.files) {
    AddPart(hasher, name);
    AddPart(hasher, bytes);
  }
  return hasher;
}

// Python reads a copy of the files, so it sees them unpacked, and the bytes that the key is of.
// `tokenizer` is empty for a method that needs none.
absl::StatusOr<std::shared_ptr<Mapping>> ComputeFromFiles(const Tokenizer& tokenizer,
                                                          const std::string& method,
                                                          std::span<const NamedText> texts) {
  Json listed = Json::array();
  uint64_t total = 0;
  for (const auto& [name, file] : texts) {
    listed.push_back(Json::array({name, file.size()}));
    total += file.size();
  }
  LS_TRY_ASSIGN(const Fd source, WriteScratchFile([&](ByteSink write) {
                  for (const auto& [name, file] : texts) LS_TRY(file.Stream(0, file.size(), write));
                  return absl::OkStatus();
                }));
  LS_TRY_ASSIGN(const Fd target, WriteScratchFile([](ByteSink) { return absl::OkStatus(); }));
  const std::vector<int> inherited = {source.get(), target.get()};
  LS_TRY_ASSIGN(Python python, tokenizer.empty() ? Python::Start(inherited)
                                                 : StartTokenizer(tokenizer, inherited));
  std::cerr << (tokenizer.empty() ? "Reading " : "Tokenizing ") << FormatBytes(total)
            << (tokenizer.empty() ? " of Parquet\n" : " of text\n");
  const Json arguments = {{"texts", listed}, {"source", source.get()}, {"target", target.get()}};
  LS_TRY(python.Call(method, arguments).status());
  return Mapping::Create(target, Mapping::Access::kRead);
}

absl::Status WriteFromFiles(const Tokenizer& tokenizer, const std::string& method,
                            std::span<const NamedText> texts, ByteSink write) {
  LS_TRY_ASSIGN(Hasher key, BeginKey(tokenizer, method));
  for (const auto& [name, file] : texts) {
    AddPart(key, absl::StrCat(file.size()));
    LS_TRY(file.Stream(0, file.size(), [&](std::string_view bytes) {
      key.Add(bytes);
      return absl::OkStatus();
    }));
  }
  return WriteCached(key.hash(), [&] { return ComputeFromFiles(tokenizer, method, texts); }, write);
}

}  // namespace

absl::StatusOr<Python> StartTokenizer(const Tokenizer& tokenizer, std::vector<int> inherited) {
  Json files = Json::object();
  for (const auto& [name, bytes] : tokenizer.files) files[name] = absl::Base64Escape(bytes);
  LS_TRY_ASSIGN(Python python, Python::Start(std::move(inherited)));
  LS_TRY(python.Call("load_tokenizer", {{"files", files}}).status());
  return python;
}

absl::Status TokenizeInPython(const Tokenizer& tokenizer, TextForm form,
                              std::span<const NamedText> texts, ByteSink write) {
  const char* method = form == TextForm::kChat   ? "tokenize_chats"
                       : form == TextForm::kRows ? "tokenize_rows"
                                                 : "tokenize_texts";
  return WriteFromFiles(tokenizer, method, texts, write);
}

void LetDataUsePython(DataSpec& spec) {
  spec.tokenize = TokenizeInPython;
  spec.convert_parquet = [](std::span<const NamedText> files, ByteSink write) {
    return WriteFromFiles(Tokenizer(), "convert_parquet", files, write);
  };
}

absl::Status ShowChatInPython(const Tokenizer& tokenizer, const std::vector<int32_t>& ids,
                              const std::vector<bool>& is_trained, ByteSink write) {
  const std::string method = "show_chat";
  const Json arguments = {{"ids", ids}, {"is_trained", is_trained}};
  LS_TRY_ASSIGN(Hasher key, BeginKey(tokenizer, method));
  key.Add(arguments.dump());
  const auto compute = [&]() -> absl::StatusOr<std::shared_ptr<Mapping>> {
    LS_TRY_ASSIGN(Python python, StartTokenizer(tokenizer));
    LS_TRY_ASSIGN(const std::string text, python.Call<std::string>(method, arguments));
    LS_TRY_ASSIGN(const Fd file, WriteScratchFile([&](ByteSink add) { return add(text); }));
    return Mapping::Create(file, Mapping::Access::kRead);
  };
  return WriteCached(key.hash(), compute, write);
}

}  // namespace lockstep
