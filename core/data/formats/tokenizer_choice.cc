#include "core/data/formats/tokenizer_choice.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>

#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/data/data_record.h"
#include "core/data/formats/file_pattern.h"
#include "core/data/tokenizer_json.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxTokenizerFileBytes = 256 << 20;
constexpr std::array kVocabularies = {"tokenizer.json", "tokenizer.model", "vocab.json",
                                      "vocab.txt"};

// Gives the ids at which the folder's generation_config.json stops, if it has any.
Ints ReadEndIds(const fs::path& folder) {
  const auto settings =
      nlohmann::json::parse(ReadFile(folder / "generation_config.json", 1 << 20).value_or(""),
                            nullptr, /*allow_exceptions=*/false);
  Ints ids;
  if (!settings.contains("eos_token_id")) return ids;
  for (const nlohmann::json& id : settings["eos_token_id"]) {  // A number counts as a list of one.
    if (id.is_number_unsigned()) ids.push_back(id.get<int64_t>());
  }
  return ids;
}

absl::StatusOr<Tokenizer> ReadTokenizer(const fs::path& folder) {
  Tokenizer tokenizer;
  const auto is_there = [&](const char* name) { return Exists(folder / name); };
  if (folder.empty() || std::ranges::none_of(kVocabularies, is_there)) return tokenizer;
  for (const fs::path inner : {"", "additional_chat_templates"}) {
    std::error_code ignored;
    for (const fs::path& file : fs::directory_iterator(folder / inner, ignored)) {
      const std::string name = inner / file.filename();
      if (!IsTokenizerFile(name) && name != "config.json") continue;
      LS_TRY_ASSIGN(tokenizer.files[name], ReadFile(file, kMaxTokenizerFileBytes));
    }
  }
  tokenizer.end_ids = ReadEndIds(folder);
  return tokenizer;
}

// tools/tokens.py writes STEM-tokenizer beside STEM.bin and STEM-inputs.npy.
fs::path FolderBesideIds(const DataSource& source) {
  std::string_view stem = source.inputs;
  if (absl::ConsumeSuffix(&stem, "-inputs.npy")) return absl::StrCat(stem, "-tokenizer");
  fs::path first;
  if (source.format != "tokens") return first;
  ListFiles(source.path, [&](std::string_view path) {
    if (first.empty()) first = path;
    return absl::OkStatus();
  }).IgnoreError();  // Opening the data gives that error.
  return first.empty() ? first : first.replace_extension() += "-tokenizer";
}

// Gives nullopt if there is no record, or if it is of ids whose tokenizer was not known.
absl::StatusOr<std::optional<Tokenizer>> ReadRunsTokenizer(const DataSpec& spec) {
  if (spec.record.empty()) return std::nullopt;
  LS_TRY_ASSIGN(const auto file, MapForReading(spec.record));
  LS_TRY_ASSIGN(DataRecord saved, At(spec.record, ParseDataRecord(file->bytes())));
  if (saved.tokenizer.empty() && saved.format != "text") return std::nullopt;
  return std::move(saved.tokenizer);
}

// Maps tokens to ids, without the added tokens. It is empty if the files do not say that in JSON.
nlohmann::json VocabularyOf(const Tokenizer& tokenizer) {
  const auto parse = [&](const char* name) {
    const auto file = tokenizer.files.find(name);
    return nlohmann::json::parse(file != tokenizer.files.end() ? file->second : "", nullptr,
                                 /*allow_exceptions=*/false);
  };
  const nlohmann::json whole = parse("tokenizer.json");
  const nlohmann::json::json_pointer place("/model/vocab");
  nlohmann::json listed = whole.contains(place) ? whole.at(place) : parse("vocab.json");
  if (listed.is_object()) return listed;
  nlohmann::json ids = nlohmann::json::object();
  // A unigram model lists pairs of a token and its score.
  for (size_t id = 0; listed.is_array() && id < listed.size(); ++id) {
    const nlohmann::json& pair = listed[id];
    if (pair.is_array() && !pair.empty() && pair[0].is_string())
      ids[pair[0].get<std::string>()] = id;
  }
  return ids;
}

// Ids from another tokenizer than the weights' would be in range, and mean other words.
absl::Status CheckSameIds(const Tokenizer& of_ids, const fs::path& folder,
                          const Tokenizer& of_weights) {
  const nlohmann::json ids = VocabularyOf(of_ids);
  const nlohmann::json trained = VocabularyOf(of_weights);
  for (const auto& [token, id] : trained.items()) {
    if (ids.empty() || (ids.contains(token) && ids.at(token) == id)) continue;
    return Invalid(
        "the data's ids come from ", folder.string(),
        ", which numbers its tokens otherwise than the tokenizer of the model's weights; "
        "write them again with that one, or set data.tokenizer to ",
        folder.string(), " to teach the model other tokens");
  }
  return absl::OkStatus();
}

absl::StatusOr<Tokenizer> FindTokenizer(const DataSpec& spec, bool trains) {
  const bool is_named = !spec.tokenizer.empty();
  if (!spec.tokenizes) {
    if (!is_named) return Tokenizer();
    return Invalid("data has both a 'tokenizer' and 'tokenize: false'; keep one");
  }
  LS_TRY_ASSIGN(std::optional<Tokenizer> of_run, ReadRunsTokenizer(spec));
  if (of_run && (!trains || spec.resumes)) return *std::move(of_run);
  const fs::path folder = is_named ? fs::path(spec.tokenizer) : FolderBesideIds(spec.train);
  LS_TRY_ASSIGN(Tokenizer of_job, ReadTokenizer(folder));
  if (!of_job.empty() && !is_named) {
    LS_TRY_ASSIGN(const Tokenizer of_weights, of_run ? *of_run : ReadTokenizer(spec.pretrained));
    LS_TRY(CheckSameIds(of_job, folder, of_weights));
  }
  if (!of_job.empty()) return of_job;
  // A run's own job still names its tokenizer when that folder has gone.
  if (of_run && (!is_named || (!of_run->empty() && !Exists(spec.tokenizer))))
    return *std::move(of_run);
  if (!is_named) return ReadTokenizer(spec.pretrained);
  return Invalid("data.tokenizer: ", spec.tokenizer,
                 " has no tokenizer.json; name a Hugging Face folder that has one");
}

}  // namespace

absl::StatusOr<Tokenizer> ChooseTokenizer(const DataSpec& spec, bool trains, InputFiles& files) {
  const auto write_choice = [&](ByteSink write) {
    LS_TRY_ASSIGN(const Tokenizer tokenizer, FindTokenizer(spec, trains));
    return write(TokenizerToJson(tokenizer).dump(-1, ' ', /*ensure_ascii=*/false,
                                                 nlohmann::json::error_handler_t::replace));
  };
  LS_TRY_ASSIGN(const auto file, files.Derive("chosen tokenizer", write_choice));
  return TokenizerFromJson(nlohmann::json::parse(file->bytes()));
}

absl::Status CheckWeightsTakeBytes(const DataSpec& spec, int64_t vocabulary_size) {
  if (vocabulary_size <= 256 || !spec.tokenizes) return absl::OkStatus();
  LS_TRY_ASSIGN(const std::optional<Tokenizer> of_run, ReadRunsTokenizer(spec));
  if (of_run) return absl::OkStatus();
  return Invalid("the model has ", Plural(vocabulary_size, "token"), " but no tokenizer",
                 spec.pretrained.empty() ? "" : " in " + spec.pretrained,
                 ", and bytes would mean nothing to it; set data.tokenizer to a folder with its "
                 "tokenizer, or data.tokenize to false if it is a model of bytes");
}

}  // namespace lockstep
