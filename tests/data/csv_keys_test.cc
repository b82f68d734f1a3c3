// Tables that need a key. Each is refused without it, by an error that names the key.

#include "absl/strings/str_format.h"
#include "tests/data/data_files.h"

namespace lockstep::test {
namespace {

class CsvKeys : public DataFiles {
 protected:
  static absl::StatusOr<JobData> Read(const std::string& text, const std::string& keys) {
    WriteText("a.csv", text);
    return Open("train: {format: csv, path: a.csv, " + keys + "}");
  }

  // Reads `text` as the evaluation file of a job that trains on the file that Read wrote last.
  static absl::StatusOr<JobData> ReadSecond(const std::string& text, const std::string& keys,
                                            const std::string& eval_keys = "") {
    WriteText("b.csv", text);
    return Open("train: {format: csv, path: a.csv, " + keys + "}, eval: {path: b.csv, " +
                eval_keys + "}");
  }

  // The file must be refused for `cause`, with `fix` as the advice. Reads it with that fix.
  static JobData Follow(const std::string& text, const std::string& keys, const std::string& cause,
                        const std::string& fix) {
    EXPECT_TRUE(FailsWith(Read(text, keys).status(), {cause, fix}));
    return Must(Read(text, keys + ", " + fix));
  }

  // Reads `text` as the evaluation file of a run that saved `record`.
  static absl::StatusOr<JobData> ReadByRecord(const std::string& text, const std::string& record,
                                              const std::string& keys = "") {
    WriteText("a.csv", text);
    WriteText("data.json", record);
    DataSpec spec = Must(
        Spec("train: {format: csv, path: a.csv, target: '2', " + keys + "}, eval: {path: a.csv}"));
    spec.record = "data.json";
    InputFiles files;
    return JobData::Open(spec, /*seed=*/1, /*trains=*/false, files);
  }

  static std::string Version1Record(const std::string& features, int width) {
    return absl::StrCat(R"({"version": 1, "format": "csv", "input_shape": [)", width,
                        R"(], "target_shape": [], "class_names": [], "target_columns": ["2"],
      "fill": [], "normalize": null, "normalize_targets": null, "held_out": "", "decimal": "",
      "features": )",
                        features, "}");
  }
};

TEST_F(CsvKeys, AFileWithNoHeaderIsRefusedAndThenEveryRowCounts) {
  // The target's text stands on the first line, on a later one, on the last one, and nowhere.
  for (const char* first_cells : {"2 3 4", "3 2 4", "3 4 2", "3 4 5"}) {
    SCOPED_TRACE(first_cells);
    const std::string text = absl::StrFormat("%c,20,7\n%c,30,8\n%c,40,9\n", first_cells[0],
                                             first_cells[2], first_cells[4]);
    const JobData data = Follow(text, "target: 2", "looks like a sample", "header: false");
    EXPECT_THAT(Flat(*data.train->targets), ElementsAre(7, 8, 9));
    EXPECT_THAT(Values(*data.train->inputs).at(0), ElementsAre(first_cells[0] - '0', 20));
    EXPECT_TRUE(Mentions(NotesOf(data), {"numbered from 0", "cell 3 of 3", "'7'"}));
  }
}

TEST_F(CsvKeys, ARowIsNoHeaderBecauseItHoldsTheTargetsWord) {
  for (const char* text : {"5.1,3.5,cat\n4.9,3,cat\n7,3.2,dog\n", "x,s,cat\nx,y,cat\nb,s,dog\n",
                           "al,1,cat\nbo,2,cat\ncy,3,dog\n"}) {
    EXPECT_TRUE(FailsWith(Read(text, "target: cat").status(), {"header: false", "columns: ["}))
        << text;
    EXPECT_TRUE(FailsWith(Read(text, "target: kind").status(), {"header: false", "columns: ["}))
        << text;
    const JobData data = Must(Read(text, "target: kind, header: false, columns: [a, b, kind]"));
    EXPECT_THAT(Flat(*data.train->targets), ElementsAre(0, 0, 1));
  }
}

TEST_F(CsvKeys, WithNoHeaderAColumnIsANumberFrom0OrAGivenName) {
  const std::string text = "0;1;2\n0;1;2\n1,5;2,5;3\n";
  EXPECT_EQ(Values(*Must(Read(text, "header: false, target: 0")).train->inputs),
            (Rows{{1, 2}, {1, 2}, {2.5, 3}}));
  for (const std::string target : {"3", "-1", "y"}) {
    EXPECT_TRUE(
        FailsWith(Read(text, "header: false, target: " + target).status(), {"from 0 to 2"}));
  }
  EXPECT_TRUE(FailsWith(Read(text, "header: false, target: b, columns: [a, b]").status(),
                        {"3 cells", "'columns' names 2"}));
  EXPECT_TRUE(FailsWith(Read(text, "target: b, columns: [a, b, c]").status(), {"header: false"}));
}

TEST_F(CsvKeys, AHeaderOfNumbersIsReadIfItCanBeToldFromARow) {
  for (const auto& [header, target] :
       {std::pair{"0,1,2", "2"}, {"2019,2020,2021", "2021"}, {"400,450,y", "y"}, {"x,5,7", "7"}}) {
    const JobData data =
        Must(Read(absl::StrCat(header, "\n0,1,2\n4,5,6\n"), absl::StrCat("target: ", target)));
    EXPECT_THAT(Flat(*data.train->targets), ElementsAre(2, 6)) << header;
  }
  EXPECT_TRUE(
      Mentions(NotesOf(Must(Read("0,1,2\n4,5,6\n", "target: 2"))), {"a.csv:1:", "header: false"}));
  const JobData data = Follow("400,450,500\n1,2,3\n", "target: 500", "a.csv:1:", "header: true");
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(3));
  EXPECT_EQ(Must(Read("a,b,spam\nx,y,spam\nz,y,ham\n", "target: spam")).train->size(), 2);
}

TEST_F(CsvKeys, ATitleIsSaidAndARowAboveTheHeaderIsRefused) {
  EXPECT_TRUE(Mentions(NotesOf(Must(Read("Sales\n\nin 2024,\nx,y\n1,2\n", "target: y"))),
                       {"a.csv:1: 2 lines above the header on line 4"}));
  const JobData data =
      Follow("3,4\n5,6\nx,y\n1,2\n", "target: y", "above the header", "skip_rows: 2");
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(2));
  EXPECT_TRUE(Mentions(NotesOf(data), {"leaves out 2 lines"}));
  for (const std::string top : {"Sales\n", "Sales,\n", "x,y\n"}) {
    EXPECT_THAT(
        Flat(*Follow(top + "1,2\n3,4\n", "target: 1, header: false", "a.csv:1", "skip_rows: 1")
                  .train->targets),
        ElementsAre(2, 4));
  }
}

TEST_F(CsvKeys, AFileWithNoQuotingKeepsItsQuotesAndItsRows) {
  for (const std::string first : {"\"Go,\" she said", "\"Never closed", "\"Closed below"}) {
    const std::string last = first == "\"Closed below" ? "here\"" : "plain";
    const JobData data = Follow(absl::StrCat("y\ttext\n1\t", first, "\n2\t", last, "\n3\tend\n"),
                                "target: y, categorical: [text]", "a.csv:2:", "quotes: false");
    EXPECT_THAT(Flat(*data.train->targets), ElementsAre(1, 2, 3));
    EXPECT_THAT(data.record.features.at(0).categories,
                testing::UnorderedElementsAre(first, last, "end"));
  }
}

TEST_F(CsvKeys, QuotesInAHeaderLeadToTheRightSetting) {
  for (const std::string name : {"\"text\" a", "\"text"})
    Follow("y\t" + name + "\tx\n1\ta b\t2\n3\tc d\t4\n", "target: y", "a.csv:1:", "quotes: false");
  EXPECT_TRUE(FailsWith(Read("\"x\",\"y z\"\n1,2\n", "target: w, quotes: false").status(),
                        {"quotes: true"}));
}

TEST_F(CsvKeys, WithNoHeaderTheAdviceCoversTheWholeTitle) {
  const std::string keys = "target: 1, header: false";
  const JobData data = Follow("Sales\nin 2024\n\n1;2\n3;4\n", keys, "a.csv:1:", "skip_rows: 3");
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(2, 4));
  EXPECT_EQ(Must(Read("sep=;\r\n1;2\r\n3;4\r\n", keys)).Fingerprints(), data.Fingerprints());
}

TEST_F(CsvKeys, AKeyThatTheSavedRecordWouldOverruleIsRefused) {
  const std::string record = Version1Record(R"([{"name": "x"}])", 1);
  for (const std::string key : {"exclude", "categorical"}) {
    EXPECT_TRUE(FailsWith(ReadByRecord("x,2\n1,0\n", record, key + ": x").status(),
                          {"'x' is under '" + key}));
  }
}

TEST_F(CsvKeys, TheEvaluationFileLosesNoRowEither) {
  Must(Read("x,y\n1,2\n", "target: y"));
  EXPECT_TRUE(
      FailsWith(ReadSecond("3,4\nx,y\n5,6\n", "target: y").status(), {"b.csv:1:", "above"}));
  EXPECT_TRUE(FailsWith(ReadSecond("4,3\n6,5\n", "target: y").status(),
                        {"b.csv:1:", "header: false", "columns: ["}));
  const JobData named =
      Must(ReadSecond("4,3\n6,5\n", "target: y", "header: false, columns: [y, x]"));
  EXPECT_THAT(Flat(*named.eval->targets), ElementsAre(4, 6));

  // The training file's title is not taken from the second file, but its columns are.
  const std::string keys = "target: y, header: false, columns: [x, y], skip_rows: 1";
  Must(Read("Title\n1,2\n", keys));
  for (const char* text : {"3,4\n5,6\n", "y,x\n4,3\n6,5\n"}) {
    EXPECT_THAT(Flat(*Must(ReadSecond(text, keys)).eval->targets), ElementsAre(4, 6));
  }
  Must(Read("1,2\n", "target: 1, header: false"));
  EXPECT_TRUE(FailsWith(ReadSecond("0,3,4\n", "target: 1, header: false").status(),
                        {"b.csv:1:", "3 cells", "the training file has 2"}));
}

TEST_F(CsvKeys, SpacesSetOffCellsByAKey) {
  const JobData data = Follow("  a    town      y\n 1.5   \"New York\" 2 \n-3\t Ulm   4\n",
                              "target: y", "by spaces", "separator: space");
  EXPECT_EQ(Values(*data.train->inputs), (Rows{{1.5, 1, 0}, {-3, 0, 1}}));

  const std::string bare = " 1  2  3\n 4  5  6\n";
  EXPECT_TRUE(FailsWith(Read(bare, "target: 2").status(), {"separator: space", "header: false"}));
  EXPECT_THAT(
      Flat(
          *Follow(bare, "target: 2, header: false", "a.csv:1:", "separator: space").train->targets),
      ElementsAre(3, 6));
  EXPECT_EQ(Follow("1  2\tx\n3  4\ty\n", "target: 1, header: false", "a.csv:1:", "separator: space")
                .train->inputs->shape(),
            (Shape{2, 3}));
  EXPECT_THAT(Flat(*Must(Read("x:y\n1:2\n", "target: y, separator: ':'")).train->targets),
              ElementsAre(2));
  EXPECT_TRUE(FailsWith(Read(bare, "target: 2, separator: ab").status(), {"one punctuation mark"}));
}

TEST_F(CsvKeys, RowsWithNoTargetAreLeftOutByAKey) {
  const auto clean = Must(Read("c,y\nred,1\nblue,2\n", "target: y")).Fingerprints();
  const JobData data = Follow("c,y\nred,1\ngreen,\nblue,2\nred,NA\n", "target: y",
                              "a.csv:3:", "missing_target: drop");
  EXPECT_EQ(data.Fingerprints(), clean);
  EXPECT_TRUE(Mentions(NotesOf(data), {"a.csv:3: 2 rows with no target", "'NA'"}));

  const std::string classes = "x,y\n1,EU\n2,\n3,NA\n4,AS\n";
  EXPECT_THAT(Flat(*Follow(classes, "target: y", "a.csv:4:", "missing_target: drop").train->inputs),
              ElementsAre(1, 4));
  EXPECT_THAT(
      Flat(*Must(Read(classes, "target: y, missing_target: drop, categorical: y")).train->inputs),
      ElementsAre(1, 3, 4));
  EXPECT_TRUE(FailsWith(Read("x,y\n1,\n", "target: y, missing_target: drop").status(),
                        {"no row has a target"}));
}

TEST_F(CsvKeys, AWordForAMissingValueIsNoClassUnlessTheJobSaysSo) {
  for (const std::string word : {"NA", "nan", "NULL", "?"}) {
    const std::string text = "x,y\n1,EU\n2," + word + "\n3,AS\n";
    EXPECT_THAT(Follow(text, "target: y", "a.csv:3:", "missing_target: drop").record.class_names,
                ElementsAre("AS", "EU"));
    EXPECT_THAT(Follow(text, "target: y", "a.csv:3:", "categorical: ['y']").record.class_names,
                testing::UnorderedElementsAre("AS", "EU", word));
  }
  EXPECT_THAT(Must(Read("x,y\n1,None\n2,+\n3,-\n", "target: y")).record.class_names,
              ElementsAre("+", "-", "None"));
}

TEST_F(CsvKeys, ALastRowNamedTotalIsKeptOrDroppedByAKey) {
  const std::string text = "c,u,y\nAcme,1,1\nBolt,2,1\nTotal,7,0\n";
  EXPECT_THAT(Flat(*Follow(text, "target: y", "a.csv:4:", "totals: keep").train->targets),
              ElementsAre(1, 1, 0));
  for (const std::string& sums : {text, std::string("u,y\n1,1\n2,1\nTotal,2\nAverage,1\n")}) {
    const JobData data = Follow(sums, "target: y", "a.csv:4:", "totals: drop");
    EXPECT_THAT(Flat(*data.train->targets), ElementsAre(1, 1));
    EXPECT_TRUE(Mentions(NotesOf(data), {"a.csv:4:", "left out"}));
  }
}

TEST_F(CsvKeys, ADateIsCalledADateAndCanBeLeftOut) {
  for (const std::string date :
       {"2024-01-31", "1/31/24", "31.01.2024", "31-Jan-24", "09:30", "2024-01"}) {
    const JobData data =
        Follow("day,x,y\n" + date + ",1,2\n", "target: y", "a date", "exclude: ['day']");
    EXPECT_EQ(Values(*data.train->inputs), (Rows{{1}}));
  }
  std::string years = "day,x,y\n";
  for (int i = 0; i < 1100; ++i) absl::StrAppend(&years, 1000 + i, "-01-31,1,2\n");
  EXPECT_TRUE(FailsWith(Read(years, "target: y").status(), {"a date"}));
  EXPECT_TRUE(FailsWith(Read("age,y\n10-19,2\n", "target: y").status(), {"not a plain number"}));
}

TEST_F(CsvKeys, LabelsThatAreNotClassNumbersGetTheAdviceCategorical) {
  const std::string text = "u,y\n1,1\n2,2\n3,1\n";
  EXPECT_TRUE(FailsWith(Must(Read(text, "target: y")).Check({}, Ids(2)),
                        {"a.csv:3:", "categorical: ['y']"}));
  const JobData data = Must(Read(text, "target: y, categorical: ['y']"));
  EXPECT_OK(data.Check({}, Ids(2)));
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(0, 1, 0));
}

TEST_F(CsvKeys, AnotherFormatIsNamedWithTheWayToReadIt) {
  const std::string zip = "PK\x03\x04" + std::string(26, '\0');
  const std::vector<std::pair<std::string, Strings>> cases = {
      {"PAR1\x15\x04\x15\x90\x81\x15L\x15\x81,\x15\x02PAR1", {"Parquet", "format: parquet"}},
      {zip + "[Content_Types].xml", {"workbook", "save the sheet"}},
      {"\xD0\xCF\x11\xE0\xA1", {"workbook"}},
      {zip + "a.csv", {"zip archive", "unpack"}},
      {"BZh91AY&SY\x81", {"bzip2", "unpack"}},
      {"\x93NUMPY\x01", {"format: npy"}},
      {"{\"x\": 1, \"y\": 2}\n{\"x\": 3, \"y\": 4}\n", {"JSON Lines", "format: jsonl"}}};
  for (const auto& [bytes, parts] : cases) {
    for (const char* keys : {"target: y", "target: y, encoding: windows-1252"}) {
      EXPECT_TRUE(FailsWith(Read(bytes, keys).status(), parts));
    }
  }
  EXPECT_EQ(Must(Read("PAR1,y\n1,2\n", "target: y")).train->size(), 1);
}

TEST_F(CsvKeys, ATableOverTheLimitOfColumnsIsToldToUseArrays) {
  std::string row;
  for (int i = 0; i < 100'000; ++i) row += "1,";
  for (const char* keys : {"target: t", "target: 0, header: false"}) {
    EXPECT_TRUE(FailsWith(Read(row + "t\n", keys).status(),
                          {"a.csv:1:", "100,000 columns", "format: npy"}));
  }
  WriteNpy("x.npy", {{1, 100'000}, Floats(100'000, 1)});
  WriteNpy("y.npy", {{1}, {1}});
  EXPECT_OK(Open("train: {format: npy, inputs: x.npy, targets: y.npy}").status());
}

TEST_F(CsvKeys, TwoUnicodeFormsOfAWordAreOneWord) {
  const std::string text =
      "Gr\u00f6\u00dfe,ann\u00e9e\nCafe\u0301,u\u0308\nCaf\u00e9,\u00fc\nBar,a\n";
  const JobData data = Must(Read(text, "target: anne\u0301e, features: Gro\u0308\u00dfe"));
  EXPECT_THAT(data.record.features.at(0).categories, ElementsAre("Bar", "Caf\u00e9"));
  EXPECT_THAT(data.record.class_names, ElementsAre("a", "\u00fc"));
  EXPECT_EQ(Values(*data.train->inputs), (Rows{{0, 1}, {0, 1}, {1, 0}}));
  EXPECT_THAT(Flat(*data.train->targets), ElementsAre(1, 1, 0));

  // A file in one form keeps its spelling, and so the order of classes on which its split depends.
  EXPECT_THAT(Must(Read("x,\u00fd\n1,z\n2,e\u0301\n", "target: \u00fd")).record.class_names,
              ElementsAre("e\u0301", "z"));
  EXPECT_THAT(Flat(*Must(ReadSecond("x,y\u0301\n1,\u00e9\n", "target: \u00fd")).eval->targets),
              ElementsAre(0));
}

TEST_F(CsvKeys, AnAddressIsTextAmongDecimalCommas) {
  const JobData data =
      Must(Read("host;x;y\n192.168.100.200;1,5;1\n192.168.100.201;2;0\n", "target: y"));
  EXPECT_EQ(Values(*data.train->inputs), (Rows{{1, 0, 1.5}, {0, 1, 2}}));
  // It does not show a decimal comma, and may stand beside any other text.
  const JobData mixed =
      Must(Read("host,x,y\n192.168.100.200,1.5,1\n10.0.0.1,2,0\nlocal,3,0\n", "target: y"));
  EXPECT_EQ(Values(*mixed.train->inputs), (Rows{{0, 1, 0, 1.5}, {1, 0, 0, 2}, {0, 0, 1, 3}}));
  EXPECT_THAT(
      Flat(*Must(Read("gdp;y\n192.168.100.200;1\n1.500.000;0\n", "target: y")).train->inputs),
      ElementsAre(192168100200.0F, 1500000));
}

TEST_F(CsvKeys, AVersion1RecordKeepsItsNumbers) {
  const std::string forms =
      Version1Record(R"([{"name": "c", "categories": ["Cafe\u0301", "Caf\u00e9"]}])", 2);
  EXPECT_EQ(Values(*Must(ReadByRecord("c,2\nCaf\u00e9,0\nCafe\u0301,1\n", forms)).eval->inputs),
            (Rows{{0, 1}, {1, 0}}));
  EXPECT_THAT(Flat(*Must(ReadByRecord("ip;2\n192.168.100.200;0\n",
                                      Version1Record(R"([{"name": "ip"}])", 1)))
                        .eval->inputs),
              ElementsAre(192168100200.0F));
  // That version took line 2 for the header, and line 4 for a repeat of it.
  const JobData bare =
      Must(ReadByRecord("1,7\n2,9\n3,8\n2,9\n", Version1Record(R"([{"name": "9"}])", 1)));
  EXPECT_THAT(Flat(*bare.eval->inputs), ElementsAre(8));
  EXPECT_TRUE(Mentions(NotesOf(bare), {"1 line above the header on line 2"}));
}

}  // namespace
}  // namespace lockstep::test
