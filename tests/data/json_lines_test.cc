// JSON Lines as tables, beside the same rows as CSV. tests/text/table_check.py covers Parquet.

#include "absl/strings/str_replace.h"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

constexpr const char* kCleanLines =
    R"({"size": 1234.5, "town": "Oslo", "sold": true, "kind": "house"}
{"size": -2, "town": "Z\u00fcrich", "sold": false, "kind": "flat"}
{"size": 0.25, "town": "Oslo", "sold": false, "kind": "house"}
)";

class JsonLines : public DataFiles {
 protected:
  static constexpr const char* kAsCsv = "train: {format: csv, path: a.csv, target: kind}, ";

  JsonLines() {
    WriteText("a.csv",
              "size,town,sold,kind\n1234.5,Oslo,true,house\n-2,Z\u00fcrich,false,flat\n"
              "0.25,Oslo,false,house\n");
  }

  static absl::StatusOr<JobData> Read(const std::string& text, const std::string& more_keys = "") {
    WriteText("a.jsonl", text);
    return Open("train: {format: jsonl, path: a.jsonl, target: kind, " + more_keys + "}");
  }

  using Edits = std::initializer_list<std::pair<std::string_view, std::string_view>>;
  static std::string Edited(Edits edits) { return absl::StrReplaceAll(kCleanLines, edits); }
};

TEST_F(JsonLines, FilesAsPeopleSaveThemGiveWhatTheCsvFileGives) {
  const JobData csv = Must(Open(kAsCsv));
  std::string utf16 = "\xFF\xFE";
  for (const char c : std::string_view(kCleanLines)) utf16 += {c, '\0'};
  for (const std::string& text :
       {std::string(kCleanLines), absl::StrCat("\xEF\xBB\xBF", kCleanLines), utf16,
        Gzip(kCleanLines), Edited({{"\n", "\r\n"}}), Edited({{"\n", "\r"}}),
        Edited({{"\n", "\n\n \t\n"}}), Edited({{R"("town": "Z)", R"("Town ": "Z)"}}),
        Edited({{"\n", "\n\xEF\xBB\xBF"}}),
        Edited({{"\\u00fc", "\u00fc"}, {"-2", "-2.0e0"}, {"0.25", "\" 0.25\""}}),
        Edited({{R"("size": -2, )", ""}, {R"("flat")", R"("flat ", "size": -2)"}}),
        Edited({{"{", R"({"__index_level_0__": 7, )"}})}) {
    SCOPED_TRACE(text);
    const JobData data = Must(Read(text));
    EXPECT_EQ(Values(*data.train->inputs), Values(*csv.train->inputs));
    EXPECT_EQ(data.Fingerprints(), csv.Fingerprints());
    const JobData mixed = Must(Open(absl::StrCat(kAsCsv, "eval: {format: jsonl, path: a.jsonl}")));
    EXPECT_EQ(Values(*mixed.eval->inputs), Values(*csv.train->inputs));
    const JobData predicted = Must(OpenForPrediction(Must(Spec(kAsCsv)), csv.record, "a.jsonl"));
    EXPECT_EQ(Values(*predicted.eval->inputs), Values(*csv.train->inputs));
  }
  EXPECT_EQ(Must(Read(Edited({{"\\u00fc", "\xFC"}}), "encoding: windows-1252")).Fingerprints(),
            csv.Fingerprints());
}

TEST_F(JsonLines, AnAbsentKeyANullAndANanAreMissingValues) {
  for (const char* size : {"", R"("size": null, )", R"("size": NaN, )"}) {
    const std::string text = Edited({{R"("size": 1234.5, )", size}, {"Oslo", R"(a \" NaN)"}});
    EXPECT_TRUE(FailsWith(Read(text).status(), {"a.jsonl:1: column 'size'", "missing: mean"}));
    const JobData data = Must(Read(text, "missing: mean, features: [size, town]"));
    EXPECT_EQ(Values(*data.train->inputs), (Rows{{-0.875, 0, 1}, {-2, 1, 0}, {0.25, 0, 1}}));
    EXPECT_EQ(data.record.features[1].categories[1], "a \" NaN");
  }
  const JobData data = Must(Read(absl::StrCat("{}\n", kCleanLines), "missing_target: drop"));
  EXPECT_EQ(data.train->size(), 3);
  EXPECT_THAT(NotesOf(data), HasSubstr("a.jsonl:1: 1 row with no target"));
}

TEST_F(JsonLines, NestedValuesAreRefusedOnlyIfTheyAreRead) {
  const std::string text =
      Edited({{"-2,", R"(-2, "tags": [1, {"size": [5]}], "more": {"kind": 1},)"}});
  EXPECT_TRUE(FailsWith(Read(text).status(),
                        {"a.jsonl:2: column 'tags' holds a list", "exclude: ['tags']"}));
  EXPECT_TRUE(FailsWith(Read(text, "exclude: tags").status(), {"'more' holds an object"}));
  EXPECT_EQ(Must(Read(text, "exclude: [tags, more]")).Fingerprints(),
            Must(Open(kAsCsv)).Fingerprints());
}

TEST_F(JsonLines, AFaultIsNamedWithItsLine) {
  std::string sparse;
  for (int i = 0; i < 20'000; ++i) absl::StrAppend(&sparse, "{\"", i, "\":1}\n");
  const std::vector<std::pair<std::string, Strings>> cases = {
      {Edited({{"\"flat\"}", "\"flat\""}}), {"a.jsonl:2: this line is not JSON", "whole object"}},
      {Edited({{"\"flat\"}\n", "\"flat\"}"}}), {"a.jsonl:2: this line is not JSON"}},
      {Edited({{"\"flat\"}\n", std::string_view("\"flat\"}\0", 8)}}), {"a.jsonl:2:", "not UTF-8"}},
      {Edited({{"\\u00fc", "\xFC"}}), {"a.jsonl:2:", "encoding: windows-1252"}},
      {Edited({{"\\u00fc", "\\ud83d"}}), {"a.jsonl:2:", "half of a character"}},
      {Edited({{"-2", "1e999"}}), {"a.jsonl:2:", "too large"}},
      {Edited({{"-2", "-Infinity"}}), {"a.jsonl:2: column 'size' holds '-Infinity'", "line 1"}},
      {Edited({{"-2", "\"1,234\""}}), {"a.jsonl:2: column 'size' holds '1,234', which is text"}},
      {Edited({{"-2", R"(-2, "size": 3)"}}), {"a.jsonl:2:", "'size' comes twice"}},
      {Edited({{"kind", "kinds"}}), {"a.jsonl: there is no column 'kind'", "'kinds'?"}},
      {absl::StrCat("[\n", kCleanLines, "]"), {"a.jsonl:1:", "JSON array", "lines=True"}},
      {absl::StrCat(kCleanLines, "7\n"), {"a.jsonl:4:", "lone value"}},
      {"{\"kind\": " + std::string(1'000'000, '['), {"a.jsonl:1: this line is not JSON"}},
      {"PAR1\x15\x04", {"format: parquet"}},
      {sparse, {"share almost none of their keys"}},
      {"\n", {"a.jsonl: the table has no rows"}}};
  for (const auto& [text, parts] : cases)
    EXPECT_TRUE(FailsWith(Read(text).status(), parts)) << text.substr(0, 300);
  EXPECT_TRUE(FailsWith(Read(kCleanLines, "separator: tab").status(), {"unknown key 'separator'"}));
}

TEST_F(JsonLines, APatternJoinsFilesAndAWorkerStillKnowsEachRowsFile) {
  WriteText("part-1.jsonl", "{\"x\": 1, \"y\": 0}\n");
  WriteText("part-2.jsonl", "\n{\"y\": 5, \"x\": 2}");
  const DataSpec spec = Must(Spec("train: {format: jsonl, path: 'part-*.jsonl', target: y}"));
  InputFiles launcher;
  ASSERT_OK(JobData::Open(spec, 1, true, launcher).status());
  WriteText("part-2.jsonl", "{\"x\": \"two\"}");
  const JobData data = Must(OpenAsWorker(spec, launcher));
  EXPECT_THAT(Flat(*data.train->inputs), ElementsAre(1, 2));
  EXPECT_TRUE(FailsWith(data.Check({}, Ids(2)), {"part-2.jsonl:2: column 'y' holds 5"}));
  InputFiles again;
  EXPECT_TRUE(FailsWith(JobData::Open(spec, 1, true, again).status(),
                        {"part-2.jsonl:1: column 'x'", "line 1 of ", "part-1.jsonl has"}));
}

TEST_F(JsonLines, ClassesFollowAPublishedHeadThatHasThem) {
  DataSpec spec = Must(Spec(kAsCsv));
  for (const auto& [labels, first] : {std::pair{Strings{"HOUSE", "FLAT"}, "house"},
                                      {Strings{"house", "hut"}, "flat"},
                                      {Strings{"house", "flat", "hut"}, "flat"}}) {
    spec.label_names = labels;
    InputFiles files;
    const JobData data = Must(JobData::Open(spec, 1, true, files));
    EXPECT_EQ(data.record.class_names.at(0), first);
    EXPECT_EQ(data.record.class_names.at(static_cast<size_t>(Flat(*data.train->targets)[1])),
              "flat");
  }
}

}  // namespace
}  // namespace lockstep::test
