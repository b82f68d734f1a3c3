#include "absl/strings/str_replace.h"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

constexpr const char* kClean =
    "size,town,sold,kind\n"
    "1234.5,Oslo,true,house\n"
    "-2,Z\xC3\xBCrich,false,flat\n"
    "0.25,Oslo,false,house\n";

class Csv : public DataFiles {
 protected:
  static absl::StatusOr<JobData> Read(const std::string& text, const std::string& more_keys = "") {
    WriteText("a.csv", text);
    return Open("train: {format: csv, path: a.csv, target: kind, " + more_keys + "}");
  }

  static absl::StatusOr<JobData> ReadSecond(const std::string& text) {
    WriteText("a.csv", kClean);
    WriteText("b.csv", text);
    return Open("train: {format: csv, path: a.csv, target: kind}, eval: {path: b.csv}");
  }

  using Edits = std::initializer_list<std::pair<std::string_view, std::string_view>>;
  static std::string Edited(Edits edits) { return absl::StrReplaceAll(kClean, edits); }

  static std::string Latin1() { return Edited({{"\xC3\xBC", "\xFC"}}); }
  static std::string Utf16() {
    std::string text = "\xFF\xFE";
    for (const char c : Latin1()) text += {c, '\0'};
    return text;
  }

  static void ExpectClean(const Dataset& data) {
    EXPECT_EQ(Values(*data.inputs),
              (Rows{{1234.5, 1, 0, 0, 1}, {-2, 0, 1, 1, 0}, {0.25, 1, 0, 1, 0}}));
    EXPECT_THAT(Flat(*data.targets), ElementsAre(1, 0, 1));
    EXPECT_THAT(data.class_names, ElementsAre("flat", "house"));
  }
};

TEST_F(Csv, FilesAsPeopleSaveThemGiveTheCleanResultAndFingerprint) {
  const auto fingerprints = Must(Read(kClean)).Fingerprints();
  for (const std::string& text :
       {std::string(kClean),
        absl::StrCat("\xEF\xBB\xBF", kClean),
        Utf16(),
        Edited({{"\n", "\r\n"}}),
        Edited({{"\n", "\r"}}),
        Edited({{",", "\t"}}),
        Edited({{",", " | "}}),
        Edited({{",", ";"}}),
        Edited({{",", ";"}, {".", ","}}),
        Edited({{",", ";"}, {".", ","}, {"1234", "1.234"}}),
        Edited({{",", ";"}, {".", ","}, {"1234", "1\u00a0234"}}),
        Edited({{"1234.5", "\"1,234.5\""}}),
        Edited({{"1234.5", "\"1234,5\""}, {"0.25", "\"0,25\""}}),
        Edited({{"Oslo", " \"Oslo\" "}, {"kind", "\"kind\""}}),
        Edited({{"\n", "\n\n,,,\n  \n"}}),
        Edited({{"\n", ",\n"}}),
        Edited({{"-2", "\u22122.0"}, {"0.25", "+2.5E-1"}}),
        Edited({{"true", "TRUE"}, {"false,f", "False,f"}}),
        Edited({{"kind", "Kind "}}),
        absl::StrCat("Sales by \"kind\", 2024\nTarget,kind\n\n", kClean),
        "sep=;\n" + Edited({{",", ";"}}),
        Edited({{"-2", "size,town,sold,kind\n-2"}}),
        Edited({{"size", ",size"}, {"1234", "0,1234"}, {"-2", "1,-2"}, {"0.25", "2,0.25"}})}) {
    SCOPED_TRACE(text);
    const JobData data = Must(Read(text));
    ExpectClean(*data.train);
    EXPECT_EQ(data.Fingerprints(), fingerprints);
    ExpectClean(*Must(ReadSecond(text)).eval);
  }
  EXPECT_EQ(Must(Read(Latin1(), "encoding: windows-1252")).record.features[1].categories[1],
            "Z\xC3\xBCrich");
  EXPECT_NE(Must(Read(Edited({{"-2", "-3"}}))).Fingerprints(), fingerprints);
}

TEST_F(Csv, TheSecondFileIsReadByName) {
  const JobData data = Must(ReadSecond("Kind;remark;sold;TOWN;size\nflat;x;true;Rome;1,5\n"));
  EXPECT_EQ(Values(*data.eval->inputs), (Rows{{1.5, 0, 0, 0, 1}}));
  EXPECT_THAT(Flat(*data.eval->targets), ElementsAre(0));
  EXPECT_TRUE(Mentions(NotesOf(data), {"b.csv:2: column 'TOWN' holds 'Rome'", "no category"}));
  EXPECT_TRUE(FailsWith(ReadSecond(Edited({{"town", "twon"}})).status(),
                        {"b.csv:1:", "no column 'town'", "'twon'?"}));
  EXPECT_TRUE(FailsWith(ReadSecond(Edited({{"flat", "Flat"}})).status(),
                        {"b.csv:3:", "not a class", "'flat'?"}));
}

TEST_F(Csv, WhatIsAmbiguousIsRefusedWithTheLineAndTheCause) {
  const std::vector<std::pair<std::string, Strings>> cases = {
      {Edited({{"-2", ""}}), {"a.csv:3: column 'size' is empty", "missing: mean"}},
      {Edited({{"-2", "N/A"}}), {"a.csv:3:", "'N/A'", "missing: mean"}},
      {Edited({{"flat", "flat\n1,Oslo,true,"}}), {"a.csv:4: column 'kind' is empty"}},
      {Edited({{"-2", "#DIV/0!"}}), {"a.csv:3:", "'#DIV/0!'", "line 2"}},
      {"size\tkind\n\" 1\tflat\n2\thouse\n3 \"\tflat\n4\thouse\n",
       {"a.csv:2:", "closes on line 4"}},
      {Edited({{"-2", "inf"}}), {"a.csv:3:", "'inf'"}},
      {Edited({{"1234.5", "$1"}, {"-2", "$2"}, {"0.25", "$1"}}), {"a.csv:2:", "units"}},
      {Edited({{"-2", "\"2,5\""}}), {"a.csv:3:", "'1234.5' on line 2 has a decimal point"}},
      {Edited({{"1234.5", "\"1,234\""}, {"0.25", "7"}}), {"a.csv:2:", "decimal: point"}},
      {Edited({{",", ";"}, {"1234.5", "1.234"}, {"0.25", "7"}}), {"a.csv:2:", "thousands"}},
      {Edited({{"-2", "2,5"}}), {"a.csv:3:", "5 cells", "has 4"}},
      {Edited({{",flat", ""}}), {"a.csv:3:", "3 cells"}},
      {Edited({{"-2", "\"-2"}}), {"a.csv:3:", "never closes"}},
      {Edited({{"true", "\"tr\nue\""}, {"-2", "\"-\"2"}}), {"a.csv:4:", "closing quote"}},
      {Edited({{"sold", "town"}}), {"a.csv:1:", "columns 2 and 3"}},
      {Edited({{"kind", "kinds"}}), {"a.csv:1:", "'kinds'?"}},
      {Edited({{"size,town,sold,kind\n", ""}}), {"a.csv:1:", "names the columns"}},
      {Edited({{"flat", "house"}}), {"only 'house'"}},
      {"a,b,kind\nx,1,2\ny,3,4\nTotal,4,6\n", {"a.csv:4:", "total"}},
      {"a,b,kind\n1,x,2\n3,y,4\n4,Total:,6\n2,Average,3\n", {"a.csv:4:", "total"}},
      {Latin1(), {"a.csv:3:", "Z\\xfcrich", "encoding: windows-1252"}},
      {Edited({{"flat", {"fl\0t", 4}}}), {"a.csv:3:", "NUL"}},
      {"size,kind\n\n", {"a.csv:1:", "no rows"}},
      {"", {"a.csv", "empty"}},
      {"size,kind\n1," + std::string(200'000, ','), {"a.csv:2:", "100,000 columns"}},
      {"size,kind\n1," + std::string(17 << 20, 'x'), {"a.csv:2:", "16.0 MiB"}}};
  for (const auto& [text, parts] : cases) {
    EXPECT_TRUE(FailsWith(Read(text).status(), parts)) << text.substr(0, 200);
  }
}

TEST_F(Csv, TheDecimalSettingSettlesWhatTheFileCannot) {
  const std::string text = "a;kind\n1.234;1\n";
  EXPECT_THAT(Flat(*Must(Read(text, "decimal: comma")).train->inputs), ElementsAre(1234));
  EXPECT_THAT(Flat(*Must(Read(text, "decimal: point")).train->inputs), ElementsAre(1.234F));
  EXPECT_TRUE(Mentions(NotesOf(Must(Read("a;kind\n1,234;1\n"))), {"a.csv:2:", "decimal comma"}));
}

TEST_F(Csv, ColumnsCanBeChosenAndNumbersCanBeCategories) {
  const std::string text = "id,zip,x,kind\n1,10,5,10\n2,9.0,6,2\n3,9,7,10\n";
  const JobData data = Must(Read(text, "features: [x, zip], categorical: [zip, kind]"));
  EXPECT_EQ(Values(*data.train->inputs), (Rows{{5, 0, 1}, {6, 1, 0}, {7, 1, 0}}));
  EXPECT_THAT(data.train->class_names, ElementsAre("2", "10"));
  EXPECT_THAT(Flat(*Must(Read(text, "id: id")).train->inputs), ElementsAre(10, 5, 9, 6, 9, 7));
  EXPECT_TRUE(Mentions(NotesOf(Must(Read(text))), {"set id: id"}));
  EXPECT_TRUE(FailsWith(Must(Read(text)).Check({}, Ids(3)), {"a.csv:2: column 'kind' holds 10"}));
  EXPECT_TRUE(FailsWith(Read(text, "features: [x, kind]").status(), {"'kind'", "twice"}));
  EXPECT_TRUE(FailsWith(Read(text, "features: x, categorical: zip").status(), {"not used"}));
  EXPECT_TRUE(FailsWith(Must(Read(kClean)).Check({}, {}), {"flat, house", "cross_entropy"}));
}

TEST_F(Csv, NamesAreNotTakenForCategories) {
  std::string text = "name,x,kind\n";
  for (int i = 0; i < 30; ++i) absl::StrAppend(&text, "person ", i, ",1,2\n");
  EXPECT_TRUE(FailsWith(Read(text).status(), {"'name' has 30 different texts", "'id'"}));
  EXPECT_EQ(Must(Read(text, "categorical: name")).train->inputs->shape(), (Shape{30, 31}));
  EXPECT_TRUE(Mentions(NotesOf(Must(Read(Edited({{"5,Oslo,t", "5,OSLO,t"}})))),
                       {"a.csv:4:", "different from 'OSLO' on line 2"}));
}

TEST_F(Csv, MissingNumbersTakeTheTrainingMeanAndCategoriesAreNotScaled) {
  WriteText("a.csv", "x,c,y\n1,a,10\n,b,20\n5,,60\n");
  WriteText("b.csv", "x,c,y\nNA,a,30\n100,b,30\n");
  const JobData data =
      Must(Open("train: {format: csv, path: a.csv, target: y, missing: mean}, eval: {path: b.csv}, "
                "normalize: auto"));
  EXPECT_OK(data.Check({}, {}));
  EXPECT_EQ(Values(*data.train->inputs), (Rows{{-1, 0, 1, 0}, {0, 0, 0, 1}, {1, 1, 0, 0}}));
  EXPECT_EQ(Values(*data.eval->inputs), (Rows{{0, 0, 1, 0}, {48.5, 0, 0, 1}}));
}

TEST_F(Csv, AWideOneHotRowIsTheSameWhenReadInPieces) {
  std::string text = "c,x,kind\n";
  for (int i = 0; i < 1100; ++i) absl::StrAppend(&text, i, ",", i, ",1\n");
  WriteText("a.csv", text);
  const JobData data = Must(Open(
      "train: {format: csv, path: a.csv, target: kind, categorical: c}, normalize: {std: 0.5}"));
  const Rows rows = Values(*data.train->inputs);
  for (const int i : {0, 1023, 1024, 1099}) {
    Floats expected(1101);
    expected[i] = 2;
    expected.back() = 2 * i;
    EXPECT_EQ(rows[i], expected) << i;
  }
}

}  // namespace
}  // namespace lockstep::test
