// What InferCsvDialect guesses about a file. csv_test.cc covers how files are then read.

#include "absl/strings/str_replace.h"
#include "core/data/formats/csv/dialect.h"
#include "core/data/formats/csv/table.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

// The caller wants the column x, which holds numbers, and the column y, which holds text.
absl::StatusOr<CsvDialect> InferDialect(std::string_view text, const CsvOptions& options = {}) {
  const DataRecord record = {.features = {{"x"}, {"y", {"a", "b"}}}};
  return InferCsvDialect(text, {.path = "a.csv", .csv = options}, &record);
}

TEST(CsvDialectTest, TheSeparatorIsTheOneThatShowsTheWantedNames) {
  for (const char* separator : {",", ";", "\t", "|"}) {
    const CsvDialect dialect =
        Must(InferDialect(absl::StrReplaceAll("X : y:z\n1:a:b\n", {{":", separator}})));
    EXPECT_EQ(dialect.separator, *separator);
    EXPECT_THAT(dialect.column_names, ElementsAre("X", "y", "z"));
  }
  EXPECT_EQ(Must(InferDialect("x;y;a,b,c,d,e\n1;a;b\n")).separator, ';');
}

TEST(CsvDialectTest, AFileOfOneColumnIsNotSplitAtItsDecimalCommas) {
  const DataRecord record = {.features = {{"x"}}, .headerless_columns = {"x"}, .decimal = ","};
  for (const auto& [text, header] : {std::pair{"x\n1,5\n", true}, {"1,5\n2,5\n", false}}) {
    const CsvDialect dialect =
        Must(InferCsvDialect(text, {.path = "a.csv", .csv = {.header = header}}, &record));
    EXPECT_EQ(dialect.separator, '\t');
    EXPECT_EQ(dialect.decimal_mark, ',');
  }
}

TEST(CsvDialectTest, TheBodyStartsUnderTheHeaderWhateverStandsAboveIt) {
  const std::vector<std::pair<std::string, int64_t>> cases = {
      {"", 1},
      {"\xEF\xBB\xBF", 1},
      {"sep=;\r\n", 2},
      {"Sales;by;town;and;year\rTarget;y\r\r", 4},
      {std::string(99, '\n'), 100}};
  for (const auto& [above, header_line] : cases) {
    SCOPED_TRACE(above);
    const std::string text = above + "x;y;\"two\nlines\"\r\n1;a;b\n";
    const CsvDialect dialect = Must(InferDialect(text));
    EXPECT_EQ(dialect.header_line, header_line);
    EXPECT_EQ(dialect.body_line, header_line + 2);
    EXPECT_EQ(text.substr(dialect.body_offset), "1;a;b\n");
  }
}

TEST(CsvDialectTest, AFileWithoutTheWantedHeaderIsRefused) {
  EXPECT_TRUE(FailsWith(InferDialect(std::string(100, '\n') + "x,y\n1,a\n").status(),
                        {"a.csv", "first 100 lines"}));
  EXPECT_TRUE(FailsWith(InferDialect("x,z\n1,a\n").status(), {"a.csv:1:", "no column 'y'"}));
}

TEST(CsvDialectTest, TheIndexOfPandasIsUnnamed) {
  const CsvDialect dialect = Must(InferDialect(",x,Unnamed: 0,y,\n0,1,0,a,\n"));
  EXPECT_THAT(dialect.column_names, ElementsAre("", "x", "Unnamed: 0", "y"));
  for (size_t i = 0; i < 4; ++i) EXPECT_EQ(IsIndexName(dialect.column_names.at(i)), i % 2 == 0);
}

TEST(CsvDialectTest, OnlySummariesAtTheEndAreAFooter) {
  const std::string five_summaries = "1,mean\n1,median\n1,count\n1,min\n1,max\n";
  const std::vector<std::pair<std::string, int64_t>> cases = {
      {"", 0},
      {"1,Total", 3},
      {"1,Grand total:\n\n,\nx,y\n", 3},
      {"1,sum\n" + five_summaries, 3},
      {"1,sum\n1,average\n" + five_summaries, 0},
      {five_summaries, 0},
      {"1,total\n2,b\n", 0},
      {"1,total\n2,b\n3,total\n", 0},
      // The last line looks like a sample, but is the end of the row of totals.
      {"Total,\"a\n2,b\"\n", 3}};
  for (const auto& [end, footer_line] : cases) {
    EXPECT_EQ(Must(InferDialect("x,y\n1,a\n" + end)).footer_line, footer_line) << end;
  }
}

TEST(CsvDialectTest, TheFirstNumberWithOneReadingSettlesTheDecimalMark) {
  const CsvDialect dialect = Must(InferDialect("x;y\n1.234;0,5\n2.5;a\n3,5;a\n"));
  EXPECT_EQ(dialect.decimal_mark, '.');
  EXPECT_EQ(dialect.decimal_evidence, "'2.5' on line 3");
}

TEST(CsvDialectTest, WithoutEvidenceTheDecimalMarkGoesWithTheSeparator) {
  for (const auto& [text, mark] : {std::pair{"x;y\n1.234;a\n", ','}, {"x,y\n1.234,a\n", '.'}}) {
    const CsvDialect dialect = Must(InferDialect(text));
    EXPECT_EQ(dialect.decimal_mark, mark);
    EXPECT_EQ(dialect.decimal_evidence, "");
  }
}

TEST(CsvDialectTest, TheJobsDecimalMarkIsNotQuestioned) {
  const CsvDialect dialect =
      Must(InferDialect("x,y\n2.5,a\n", {.decimal = CsvOptions::Decimal::kComma}));
  EXPECT_EQ(dialect.decimal_mark, ',');
  EXPECT_EQ(dialect.decimal_evidence, "the job");
}

TEST(CsvDialectTest, AFaultyRowEndsTheGuessingWithoutAnError) {
  const CsvDialect dialect = Must(InferDialect("x,y\n1\n2.5,a\n3,total\n"));
  EXPECT_EQ(dialect.footer_line, 0);
  EXPECT_EQ(dialect.decimal_evidence, "");
}

}  // namespace
}  // namespace lockstep::test
