#include "core/data/formats/tokenized.h"

#include <algorithm>

#include "core/data/formats/file_pattern.h"
#include "core/data/formats/string_list.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

absl::Status WriteIds(const FormatContext& context, TextForm form, const Strings& paths,
                      ByteSink write) {
  if (!context.spec.tokenize) {
    return At(
        context.source.origin,
        Invalid("only the lockstep program can tokenize text; write the ids with tools/tokens.py ",
                form == TextForm::kChat ? "chat, and use format: npy"
                                        : "text, and use format: tokens"));
  }
  LS_TRY_ASSIGN(auto files, At(context.source.origin, context.files.OpenAll(paths)));
  std::vector<NamedText> texts;
  texts.reserve(files.size());
  for (size_t i = 0; i < files.size(); ++i) texts.push_back({paths[i], std::move(files[i])});
  return context.spec.tokenize(context.record.tokenizer, form, texts, write);
}

}  // namespace

absl::StatusOr<Strings> ListSourceFiles(const FormatContext& context) {
  LS_TRY_ASSIGN(const StringList listed,
                StringList::Derive(context.cache_key, context.files, [&](ByteSink add) {
                  return At(context.source.origin, ListFiles(context.source.path, add));
                }));
  Strings paths;
  for (int64_t i = 0; i < listed.size(); ++i) paths.emplace_back(listed[i]);
  return paths;
}

absl::StatusOr<TokenizedFiles> TokenizeFiles(const FormatContext& context, TextForm form,
                                             const Strings& paths) {
  const DataSource& source = context.source;
  return DeriveTokenized(context, absl::StrCat("ids of ", source.format, " ", source.path),
                         [&](ByteSink write) { return WriteIds(context, form, paths, write); });
}

absl::StatusOr<TokenizedFiles> DeriveTokenized(const FormatContext& context,
                                               std::string_view cache_key,
                                               absl::FunctionRef<absl::Status(ByteSink)> tokenize) {
  LS_TRY_ASSIGN(const auto file, context.files.Derive(cache_key, tokenize));
  const size_t end = file->bytes().rfind('\n');
  if (end == std::string_view::npos) return MalformedTokens();
  Tokenizer& tokenizer = context.record.tokenizer;
  try {
    const auto facts = nlohmann::json::parse(file->bytes().substr(end));
    const DType dtype = facts.at("bytes_per_id") == 2 ? DType::kU16 : DType::kU32;
    facts.at("class_name").get_to(tokenizer.class_name);
    for (const int64_t id : facts.at("end_ids").get<Ints>()) {
      if (std::ranges::count(tokenizer.end_ids, id) == 0) tokenizer.end_ids.push_back(id);
    }
    if (facts.contains("chat_template"))
      facts.at("chat_template").get_to(tokenizer.files["chat_template.jinja"]);
    return TokenizedFiles{file, dtype, static_cast<int64_t>(end / SizeOf(dtype)),
                          facts.value("notes", Strings()), file->bytes().substr(end)};
  } catch (const nlohmann::json::exception&) {
    return MalformedTokens();
  }
}

absl::Status MalformedTokens() {
  return absl::UnavailableError("the tokenizer's output is malformed; install Lockstep again");
}

}  // namespace lockstep
