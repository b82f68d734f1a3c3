#include "core/data/formats/csv/lazy_table.h"

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "core/data/formats/csv/cell_table.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/csv_table.h"
#include "core/data/formats/csv/json_lines.h"
#include "core/data/formats/csv/other_formats.h"
#include "core/data/formats/text_encoding.h"
#include "core/data/formats/tokenized.h"

namespace lockstep {
namespace {

constexpr std::string_view kParquetMagic = "PAR1";

// Tells which of the three formats a file has, by how it starts.
absl::StatusOr<std::string> GuessTableFormat(const InputFile& file) {
  LS_TRY_ASSIGN(std::string head, file.ReadHead(256));
  // A CSV file may start with these letters too, but goes on as text.
  const auto is_binary = [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); };
  if (head.starts_with(kParquetMagic) && std::ranges::any_of(head, is_binary)) return "parquet";
  std::erase_if(head, [](char c) { return !absl::ascii_isgraph(c); });
  return head.starts_with("{\"") || head.starts_with("{}") ? "jsonl" : "csv";
}

// Gives a copy of a file in UTF-8. A parser gets a copy because that cannot change between passes.
absl::StatusOr<std::shared_ptr<const Mapping>> ConvertCopy(std::shared_ptr<const Mapping> copy,
                                                           const std::string& path,
                                                           const CsvOptions& options) {
  const std::string encoding = MarkedEncoding(copy->bytes()).value_or(options.encoding);
  if (encoding.empty() || LooseName(encoding) == "utf8") return copy;
  LS_TRY_ASSIGN(const Fd converted, WriteScratchFile([&](ByteSink write) {
                  return At(path, ConvertToUtf8(copy->bytes(), encoding, write));
                }));
  return Mapping::Create(converted, Mapping::Access::kRead);
}

}  // namespace

absl::StatusOr<LazyTable> LazyTable::Open(const FormatContext& context) {
  const DataSource& source = context.source;
  LazyTable lazy(context);
  lazy.format_ = source.format;
  Strings& paths = lazy.places_.paths;
  LS_TRY_ASSIGN(paths, source.format == "csv" ? Strings{source.path} : ListSourceFiles(context));
  LS_TRY_ASSIGN(lazy.files_, At(source.origin, context.files.OpenAll(paths)));
  // No setting names the format of a prediction's inputs.
  if (!source.has_targets && paths.size() == 1) {
    LS_TRY_ASSIGN(lazy.format_, GuessTableFormat(lazy.files_.front()));
  }
  lazy.places_.counts_rows = lazy.format_ == "parquet";
  return lazy;
}

absl::StatusOr<const Table*> LazyTable::Get() {
  if (table_) return table_.get();
  if (format_ == "csv") {
    LS_TRY(ReadCsv());
    return table_.get();
  }
  LS_TRY_ASSIGN(const Fd cells, WriteScratchFile([&](ByteSink write) {
                  return format_ == "parquet" ? WriteParquetCells(write) : WriteJsonCells(write);
                }));
  LS_TRY_ASSIGN(bytes_, Mapping::Create(cells, Mapping::Access::kRead));
  LS_TRY_ASSIGN(table_, OpenCellTable(bytes_->bytes(), context_.source, places_));
  return table_.get();
}

absl::Status LazyTable::ReadCsv() {
  const DataSource& source = context_.source;
  const std::string& path = places_.paths.front();
  LS_TRY_ASSIGN(bytes_, InputFile::CopyToScratch(files_));
  LS_TRY(At(path, CheckIsNoOtherFormat(bytes_->bytes())));
  LS_TRY_ASSIGN(bytes_, ConvertCopy(bytes_, path, source.csv));
  const DataRecord* record = context_.fits_schema ? nullptr : &context_.record;
  LS_TRY_ASSIGN(CsvDialect dialect, InferCsvDialect(bytes_->bytes(), source, record));
  context_.notes.insert(context_.notes.end(), dialect.notes.begin(), dialect.notes.end());
  table_ = std::make_unique<CsvTable>(bytes_->bytes(), source, std::move(dialect));
  return absl::OkStatus();
}

absl::Status LazyTable::WriteJsonCells(ByteSink write) const {
  std::shared_ptr<const Mapping> text;
  const auto read = [&](size_t file) -> absl::StatusOr<std::string_view> {
    const std::string& path = places_.paths[file];
    LS_TRY_ASSIGN(const std::string format, GuessTableFormat(files_[file]));
    if (format == "parquet") return Invalid(path, ": this is Parquet; set format: parquet");
    LS_TRY_ASSIGN(text, InputFile::CopyToScratch({&files_[file], 1}));
    LS_TRY_ASSIGN(text, ConvertCopy(text, path, context_.source.csv));
    return text->bytes();
  };
  return ConvertJsonLines(places_, read, write);
}

absl::Status LazyTable::WriteParquetCells(ByteSink write) const {
  std::vector<NamedText> named;
  for (size_t i = 0; i < files_.size(); ++i) {
    const std::string& path = places_.paths[i];
    LS_TRY_ASSIGN(const std::string head, files_[i].ReadHead(32));
    if (head.starts_with("version https://git-lfs"))
      return Invalid(path, ": this only points to the data; fetch that with git lfs pull");
    if (!head.starts_with(kParquetMagic))
      return Invalid(path, ": this is not a Parquet file; for text, set format to csv or jsonl");
    named.push_back({path, files_[i]});
  }
  if (context_.spec.convert_parquet) return context_.spec.convert_parquet(named, write);
  return At(context_.source.origin,
            Invalid("only the lockstep program can read Parquet; save it as CSV or JSON Lines"));
}

}  // namespace lockstep
