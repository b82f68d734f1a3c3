// A table's column of text, with a tokenizer of bytes. tests/text/table_check.py has transformers'.

#include "absl/strings/str_split.h"
#include "core/base/hash.h"
#include "nlohmann/json.hpp"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

class TextColumns : public DataFiles {
 protected:
  TextColumns() {
    WriteText("tokenizer/tokenizer.json", "{}");
    WriteText("a.csv", "n,a,b,y\n1,\"x, \"\"y\"\"\r\nz\",q,good\n2,,rs,bad\n3,NA,,good\n");
  }

  // A row is '^' and its bytes, of which the second text's have the type 1. '_' pads it.
  absl::Status Tokenize(std::span<const NamedText> texts, ByteSink write) {
    ++calls_;
    const Strings lines = absl::StrSplit(Must(texts[0].file.ReadHead(1 << 20)), '\n');
    const size_t limit = lines[0] == "0" ? 12 : std::stoul(lines[0]);
    Ints cut;
    for (size_t row = 0; row + 2 < lines.size(); ++row) {
      const auto parts = nlohmann::json::parse(lines[row + 1]).get<Strings>();
      std::vector<uint32_t> ids = {'^'};
      for (uint32_t type = 0; type < parts.size(); ++type) {
        for (const char c : parts[type])
          ids.push_back((static_cast<uint8_t>(c) + shift_) | type << RowHead::kTypeShift);
      }
      if (ids.size() > limit) cut.push_back(static_cast<int64_t>(row));
      ids.resize(std::min(ids.size(), limit));
      const RowHead head = {static_cast<uint32_t>(ids.size()),
                            static_cast<uint32_t>(HashBytes(lines[row + 1])), 0};
      LS_TRY(write(BytesOf(std::span(&head, 1))));
      LS_TRY(write(BytesOf(std::span(ids))));
    }
    return write(absl::StrCat(R"(
{"bytes_per_id": 4, "end_ids": [], "class_name": "Bytes", "pad_id": 95, "pad_type": 0, "pads_left": )",
                              pads_left_ ? "true" : "false", R"(, "limit": )", limit,
                              R"(, "cut": )", cut.size(), R"(, "first_cut": )",
                              cut.empty() ? 0 : cut[0], "}"));
  }

  DataSpec TextSpec(const std::string& source, const std::string& more = "") {
    DataSpec spec = Must(Spec("tokenizer: tokenizer, train: {target: y, " + source + "}, " + more));
    spec.tokenize = [this](const Tokenizer&, TextForm, auto texts, ByteSink write) {
      return Tokenize(texts, write);
    };
    return spec;
  }

  static absl::StatusOr<JobData> OpenSpec(const DataSpec& spec) {
    InputFiles files;
    return JobData::Open(spec, 1, /*trains=*/true, files);
  }

  static Strings Spell(const Column& column, char zero = 0) {
    Strings rows;
    for (const Floats& row : Values(column)) {
      rows.emplace_back();
      for (const double value : row) rows.back() += static_cast<char>(zero + value);
    }
    return rows;
  }

  static constexpr const char* kOne = "format: csv, path: a.csv, text: a";

  int calls_ = 0;
  uint32_t shift_ = 0;
  bool pads_left_ = false;
};

TEST_F(TextColumns, RowsAreAsLongAsTheLongestTextAndHaveAMask) {
  const JobData data = Must(OpenSpec(TextSpec(kOne)));
  EXPECT_EQ(data.train->input_name, "input_ids");
  EXPECT_THAT(Spell(*data.train->inputs), ElementsAre("^x, \"y\"\nz", "^________", "^NA______"));
  ASSERT_EQ(data.train->fields.size(), 1);
  EXPECT_EQ(data.train->fields[0].name, "attention_mask");
  EXPECT_THAT(Spell(*data.train->fields[0].column, '0'),
              ElementsAre("111111111", "100000000", "111000000"));
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(1, 0, 1));
  EXPECT_THAT(NotesOf(data), HasSubstr("a.csv:4: column 'a' is empty"));
  EXPECT_EQ(data.record.tokenizer.class_name, "Bytes");
  EXPECT_TRUE(data.record.tokenizer.files.contains("tokenizer.json"));
  EXPECT_TRUE(FailsWith(data.Check(Ids(100), Ids(2)), {"a.csv:2: the tokenized text holds 120"}));

  WriteText("a.jsonl", R"({"y": "good", "a": "x, \"y\"\nz", "other": [1]}
{"y": "bad"}
{"a": "NA", "y": "good"})");
  EXPECT_EQ(Must(OpenSpec(TextSpec("format: jsonl, path: a.jsonl, text: a"))).Fingerprints(),
            data.Fingerprints());
  shift_ = 1;
  EXPECT_NE(Must(OpenSpec(TextSpec(kOne))).Fingerprints(), data.Fingerprints());
}

TEST_F(TextColumns, APairHasTokenTypesAndPaddingTakesTheTokenizersSide) {
  pads_left_ = true;
  WriteText("b.jsonl", R"({"a": " k ", "b": null, "y": "bad"})");
  const JobData data =
      Must(OpenSpec(TextSpec("format: csv, path: a.csv, text: [a, b], sequence_length: 5",
                             "eval: {format: jsonl, path: b.jsonl}")));
  EXPECT_THAT(Spell(*data.train->inputs), ElementsAre("^x, \"", "__^rs", "__^NA"));
  EXPECT_EQ(data.train->fields.at(1).name, "token_type_ids");
  EXPECT_THAT(Spell(*data.train->fields[1].column, '0'), ElementsAre("00000", "00011", "00000"));
  EXPECT_THAT(NotesOf(data), HasSubstr("a.csv:2: 1 of 3 rows cut to 5 tokens"));
  EXPECT_THAT(Spell(*data.eval->inputs), ElementsAre("_^ k "));
  EXPECT_THAT(Spell(*data.eval->fields.at(0).column, '0'), ElementsAre("01111"));
  EXPECT_THAT(Spell(*data.eval->fields.at(1).column, '0'), ElementsAre("00000"));
}

TEST_F(TextColumns, OtherFilesAndWorkersGetTheTrainingDatasLength) {
  WriteText("b.csv", "y,a\nbad,0123456789\n");
  DataSpec spec = TextSpec(kOne, "eval: {path: b.csv}");
  InputFiles launcher;
  const JobData data = Must(JobData::Open(spec, 1, true, launcher));
  EXPECT_THAT(Spell(*data.eval->inputs), ElementsAre("^01234567"));
  EXPECT_EQ(Must(OpenAsWorker(spec, launcher)).Fingerprints(), data.Fingerprints());
  EXPECT_EQ(calls_, 2);

  std::filesystem::remove_all("tokenizer");
  WriteText("new.csv", "a\nyes, sir\n\"\"\nno\n");
  EXPECT_THAT(Spell(*Must(OpenForPrediction(spec, data.record, "new.csv")).eval->inputs),
              ElementsAre("^yes, sir", "^________", "^no______"));
  spec.record = "data.json";
  spec.resumes = true;
  EXPECT_EQ(Must(OpenSpec(spec)).Fingerprints(), data.Fingerprints());
  spec.default_sequence_length = 20;
  EXPECT_EQ(Must(OpenSpec(spec)).eval->inputs->shape(), (Shape{1, 20}));
}

TEST_F(TextColumns, ASplitKnowsATrainedTextAtAnotherLength) {
  std::string text = "a,y\nunlabelled,\n";
  for (int i = 10; i < 50; ++i) absl::StrAppend(&text, i, " words,", i % 2, "\n");
  WriteText("a.csv", text);
  const std::string source = absl::StrCat(kOne, ", missing_target: drop");
  const JobData first = Must(OpenSpec(TextSpec(source, "eval: {split: 0.25}")));
  WriteText("data.json", FormatDataRecord(first.record));
  DataSpec spec = TextSpec(source + ", sequence_length: 3", "eval: {split: 0.5}");
  spec.record = "data.json";
  const JobData second = Must(OpenSpec(spec));
  Strings held_out = Spell(*first.eval->inputs);
  ASSERT_EQ(held_out.size(), 10);
  for (size_t i = 0; i < held_out.size(); ++i) {
    held_out[i].resize(3);
    EXPECT_EQ(Flat(*first.eval->targets)[i], held_out[i][2] % 2);
  }
  EXPECT_EQ(Spell(*second.eval->inputs), held_out);
}

TEST_F(TextColumns, KeysThatDoNotApplyAreRefused) {
  const std::string table = "train: {format: csv, path: a.csv, target: y, ";
  const std::vector<std::pair<std::string, Strings>> mistakes = {
      {table + "text: a, features: n}", {"remove 'features'"}},
      {table + "text: a, missing: mean}", {"remove 'missing'"}},
      {table + "text: [a, b, n]}", {"one column, or a pair"}},
      {table + "sequence_length: 5}", {"set 'text'"}},
      {table + "text: a}, eval: {path: a.csv, text: b}", {"another 'text'"}},
      {table + "text: a}, normalize: auto", {"cannot be normalized"}},
      {table + "text: y}", {"asked for twice"}},
      {table + "text: c}", {"no column 'c'"}},
      {table + "text: a, categorical: n}", {"is not used"}},
      {table + "text: a}", {"set data.tokenizer"}},
      {table + "text: a}, tokenize: false", {"remove 'tokenize: false'"}},
      {table + "text: a}, tokenizer: tokenizer", {"only the lockstep program"}}};
  for (const auto& [keys, parts] : mistakes) EXPECT_TRUE(FailsWith(Open(keys).status(), parts));
  WriteText("a.csv", "a,y\nfine,0\ncaf\xE9,1\n");
  EXPECT_TRUE(FailsWith(OpenSpec(TextSpec(kOne)).status(), {"a.csv:3: column 'a'", "not UTF-8"}));
}

}  // namespace
}  // namespace lockstep::test
