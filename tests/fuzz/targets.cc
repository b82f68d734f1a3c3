#include "tests/fuzz/targets.h"

#include <cmath>
#include <numeric>

#include "core/data/formats/array_formats.h"
#include "core/data/formats/csv/cell_table.h"
#include "core/data/formats/csv/csv_table.h"
#include "core/data/formats/csv/json_lines.h"
#include "core/data/formats/csv/other_formats.h"
#include "core/data/formats/csv/survey.h"
#include "core/data/formats/csv/values.h"
#include "core/data/formats/image/codecs.h"
#include "core/data/formats/image/decode.h"
#include "core/data/formats/image/resize.h"
#include "core/data/formats/token_file.h"
#include "core/model/graph_file.h"
#include "core/tensor/safetensors.h"
#include "launcher/job_file/yaml_tree.h"
#include "tests/fuzz/writers.h"

namespace lockstep::test {
namespace {

void CheckLiesIn(std::string_view file, const TensorView& view) {
  CHECK_OK(CheckShape(view.spec.shape));
  CHECK(view.data >= file.begin() && view.data <= file.end());
  CHECK_LE(view.spec.bytes(), static_cast<size_t>(file.end() - view.data));
}

template <auto Parse>
absl::Status ParseArray(std::string_view bytes) {
  LS_TRY_ASSIGN(const StoredArray array, Parse(bytes, bytes.size()));
  CheckLiesIn(bytes, array.view);
  CHECK(array.view.data + array.view.spec.bytes() * (array.is_extended ? 2 : 1) == bytes.end());
  return absl::OkStatus();
}

absl::Status ParseTokens(std::string_view bytes) {
  LS_TRY_ASSIGN(const TensorView tokens, ParseTokenFile(bytes, bytes.size()));
  CheckLiesIn(bytes, tokens);
  CHECK(tokens.data + tokens.spec.bytes() == bytes.end());
  return absl::OkStatus();
}

absl::Status ParseTensors(std::string_view bytes) {
  Metadata metadata;
  LS_TRY_ASSIGN(const NamedTensors tensors, ParseSafetensors(bytes, &metadata));
  for (const auto& [name, view] : tensors) CheckLiesIn(bytes, view);
  CHECK_OK(ParseSafetensors(SafetensorsFile(tensors).Join()).status());
  return absl::OkStatus();
}

void CheckValue(double value, const Strings& labels, bool may_be_missing) {
  CHECK(labels.empty() ? std::isfinite(value) || (may_be_missing && std::isnan(value))
                       : value >= 0 && value < std::ssize(labels));
}

// What the survey finds must survive being saved, and must cover every label in the file.
absl::StatusOr<DataRecord> ParseTable(const Table& table) {
  Strings notes;
  LS_TRY_ASSIGN(const DataRecord found, SurveyTable(table, notes));
  DataRecord record = ParseDataRecord(FormatDataRecord(found)).value();
  CHECK(record.features == found.features && record.class_names == found.class_names);
  double last_line = table.header_line() - (table.has_header() ? 0 : 1);
  LS_TRY(WriteTableValues(table, record, /*has_means=*/true, notes, [&](std::string_view row) {
    const std::span values(reinterpret_cast<const double*>(row.data()),
                           row.size() / sizeof(double));
    CHECK_EQ(values.size(), record.features.size() + 2);
    CHECK_GT(values.front(), last_line);
    last_line = values.front();
    for (size_t i = 0; i < record.features.size(); ++i) {
      CheckValue(values[i + 1], record.features[i].categories, /*may_be_missing=*/true);
    }
    CheckValue(values.back(), record.class_names, /*may_be_missing=*/false);
    return absl::OkStatus();
  }));
  return record;
}

absl::Status ParseJsonLines(std::string_view bytes) {
  const DataSource source = {
      .format = "jsonl",
      .path = "file.jsonl",
      .csv = {
          .target = {"y"}, .exclude = {"n"}, .fills_missing = true, .drops_missing_targets = true}};
  const RowPlaces places = {{source.path}};
  std::string cells;
  const auto add = [&](std::string_view more) {
    cells += more;
    return absl::OkStatus();
  };
  LS_TRY(ConvertJsonLines(places, [&](size_t /*file*/) { return bytes; }, add));
  const auto table = OpenCellTable(cells, source, places);
  absl::Status status = table.ok() ? ParseTable(**table).status() : table.status();
  CHECK(!absl::IsUnavailable(status)) << status;
  return status;
}

absl::Status ParseCsvWith(std::string_view bytes, CsvOptions options) {
  DataSource source = {.format = "csv", .path = "file.csv", .csv = std::move(options)};
  Strings notes;
  LS_TRY_ASSIGN(const CsvDialect dialect, InferCsvDialect(bytes, source, /*record=*/nullptr));
  LS_TRY_ASSIGN(const DataRecord record, ParseTable(CsvTable(bytes, source, dialect)));
  // The same text as a prediction's inputs may be refused, but must do no harm.
  source.has_targets = false;
  if (const auto again = InferCsvDialect(bytes, source, &record); again.ok()) {
    WriteTableValues(CsvTable(bytes, source, *again), record, /*has_means=*/true, notes,
                     [](std::string_view) { return absl::OkStatus(); })
        .IgnoreError();
  }
  return absl::OkStatus();
}

// Reads the text under several sets of keys, and succeeds if any of them does.
absl::Status ParseCsv(std::string_view bytes) {
  using enum CsvOptions::Totals;
  LS_TRY(CheckIsNoOtherFormat(bytes));
  const std::vector<CsvOptions> jobs = {
      {.target = {"y"}, .fills_missing = true},
      {.target = {"1"}, .totals = kKeep},
      {.target = {"1"}, .drops_missing_targets = true, .totals = kDrop, .header = false},
      {.target = {"y"},
       .exclude = {"a"},
       .header = false,
       .columns = {"a", "b", "y"},
       .skip_rows = 1},
      {.target = {"y"}, .header = true, .separator = CsvOptions::kSpaces}};
  bool is_read = false;
  for (const CsvOptions& options : jobs) is_read |= ParseCsvWith(bytes, options).ok();
  return is_read ? absl::OkStatus() : Invalid("file.csv: no set of keys reads the file");
}

absl::Status ParseImage(std::string_view bytes) {
  const size_t choice = bytes.size();
  const ImageTransform transform = {
      .channels = choice % 2 == 0 ? 3 : 1,
      .height = 5,
      .width = choice % 5 == 0 ? 5 : 7,
      .alpha = static_cast<ImageTransform::Alpha>(choice % 3),
      .crop_pct = choice % 7 < 3 ? std::optional(0.875) : std::nullopt,
      .squashes = choice % 7 == 0,
      .is_bicubic = choice % 11 < 5};
  LS_TRY_ASSIGN(const Image image, DecodeImage(bytes, transform));
  const auto shape = [](const auto& raster) {
    return Ints{raster.channels, raster.height, raster.width};
  };
  const Ints whole = std::visit(shape, image);
  CHECK(whole[0] == transform.channels && whole[1] * whole[2] <= kMaxImagePixels);
  const Planes planes = ResizeAndCrop(image, {}, transform);
  CHECK(std::visit([](const auto& levels) { return std::ssize(levels); }, planes) ==
        transform.channels * transform.height * transform.width);
  const absl::StatusOr<Planes> direct = DecodeAndTransform(bytes, transform);
  CHECK(direct.ok() && *direct == planes);
  const Box corner = {{whole[1] / 2, whole[1]}, {0, (whole[2] + 2) / 3}};
  const auto cropped = DecodeAndCrop(bytes, [&](int64_t, int64_t) { return corner; }, transform);
  CHECK(cropped.ok() && *cropped == CropAndResize(image, {}, corner, transform));
  if (const absl::StatusOr<Mask> mask = DecodeMask(bytes); mask.ok())
    CHECK(shape(mask->classes) == (Ints{1, whole[1], whole[2]}));
  return absl::OkStatus();
}

void CheckTree(const YamlNode& node, int depth) {
  CHECK_LE(depth, 64);
  for (const YamlNode& child : node.children) {
    CHECK(!node.is(YamlNode::Kind::kMap) || node.Find(child.key) == &child);
    CHECK(child.origin.starts_with("job.yaml:"));
    CheckTree(child, depth + 1);
  }
}

absl::Status ParseTree(std::string_view bytes) {
  LS_TRY_ASSIGN(const YamlNode tree, ParseYaml(std::string(bytes), "job.yaml"));
  CheckTree(tree, 1);
  FormatYaml(tree);
  return absl::OkStatus();
}

absl::Status ParseRecord(std::string_view bytes) {
  LS_TRY_ASSIGN(const DataRecord record, ParseDataRecord(bytes));
  const std::string text = FormatDataRecord(record);
  CHECK_EQ(FormatDataRecord(ParseDataRecord(text).value()), text);
  return absl::OkStatus();
}

// The checksum is made to fit, or nothing would get past it.
absl::Status ParseGraph(std::string_view bytes) {
  LS_TRY_ASSIGN(const auto file, ParseGraphFile(WithGraphChecksum(bytes)));
  for (const auto& [shape, values] : file->constants)
    CHECK_EQ(std::ssize(values), NumElements(shape));
  for (const GraphFile::Pass* pass : {&file->training, &file->evaluation}) {
    int64_t next = file->first_node();
    for (const GraphFile::Node& node : pass->nodes) {
      for (const int64_t input : node.inputs) CHECK(input >= 0 && input < next);
      CHECK(CheckShape(node.shape).ok() && NumElements(node.shape) > 0);
      ++next;
    }
    CHECK(pass->output >= 0 && pass->output < next);
  }
  return absl::OkStatus();
}

constexpr const char* kGraphSample = R"({"format": "lockstep-graph", "version": 1,
"inputs": [{"name": "x", "dtype": "float32", "shape": [4]}],
"tensors": [{"name": "w", "dtype": "float32", "shape": [3, 4], "parameter": true,
             "requires_grad": true, "aliases": ["v"]}],
"constants": [{"shape": [1], "base64": "AACAPw=="}],
"training": {"nodes": [{"op": "linear", "inputs": [0, 1], "shape": [1, 3], "module": "a",
                        "attrs": {"b": true, "p": 0.5, "s": "t", "i": [1], "f": [0.5]}}], "output": 3},
"evaluation": {"nodes": [], "output": 0},
)";

Pixels Ramp(int channels) {
  Pixels pixels = {9, 12, channels, std::string(9 * 12 * channels, 0)};
  std::iota(pixels.bytes.begin(), pixels.bytes.end(), 0);
  return pixels;
}

}  // namespace

std::map<std::string, FuzzTarget> FuzzTargets() {
  const std::string data = EncodeIntegers({1, 2, 3, 4, 5, 600}, 4);
  const NamedTensors tensors = {{"a.weight", {{DType::kF32, {2, 3}}, data.data()}},
                                {"a.count", {{DType::kI64, {}}, data.data()}}};
  const DataRecord record = {.format = "csv",
                             .input_shape = {3},
                             .class_names = {"no", "yes"},
                             .features = {{"a"}, {"b", {"x", "y"}}},
                             .target_columns = {"y"},
                             .fill = {0.5, 0, 0},
                             .normalization = Normalization{{1, 0, 0}, {2.5}}};
  return {
      {"csv",
       {ParseCsv,
        {"a,b,y\n1.5,red,3\n-2e3,\"dark, \"\"blue\"\"\",4\n\"1,234.5\",red,5\n",
         "\uFEFFSales\r\n\r\n;a;y;\r\n0;1,5;cat;\r\n1;NA;\"d\r\nog\";\r\n;;;\r\n2;1.000;cat;\r\n",
         "y\tok\n1\tTrue\n2\tfalse\ny\tok\n3\tTRUE",
         "1,5;2;192.168.100.200\n2;;10.0.0.1\n3;4;e\u0301\n4;5;\u00e9\n9;11;Total\n",
         "Title\n2024-01-31,1,2\n2024-02-01,3,4\n", " a \t y\n\"b c\"  1 \n d 2\n"}}},
      {"graph", {ParseGraph, {kGraphSample}}},
      {"idx", {ParseArray<ParseIdx>, {IdxFile(0x08, {2, 3, 4}, data), IdxFile(0x0D, {6}, data)}}},
      {"image",
       {ParseImage,
        {PngFile(Ramp(1)), PngFile(Ramp(4)), JpegFile(Ramp(1)), JpegFile(Ramp(3), 6),
         PalettePngFile(Ramp(1), 108), BmpFile(Ramp(3)), RunLengthBmpFile(), TiffFile(Ramp(3)),
         WebpFile(Ramp(3))}}},
      {"jsonl",
       {ParseJsonLines,
        {"{\"a\": 1.5, \"b\": \"r\\u00e9d\", \"n\": [1, {\"y\": 2}], \"y\": 3}\n{\"y\": -2e3, "
         "\"b\": \"x\"}\n",
         "\uFEFF{\"n\":0,\"y\":true,\"a\":NaN}\r\n\r\n{\"a\":\"7\",\"y\":false}\r\n{\"y\":null}"}}},
      {"npy",
       {ParseArray<ParseNpy>,
        {NpyFile(1, "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }", data),
         NpyFile(3, "{'shape': (12L,), 'fortran_order': True, 'descr': '>u2'}", data)}}},
      {"record", {ParseRecord, {FormatDataRecord(record)}}},
      {"safetensors", {ParseTensors, {SafetensorsFile(tensors, {{"step", "7"}}).Join()}}},
      {"tokens", {ParseTokens, {data, TokenFile({1, 50256, 3}, 2), TokenFile({128000, 5}, 4)}}},
      {"yaml",
       {ParseTree,
        {"a: &x {b: 1_000, c: [True, 'd', ~]}\r\ne:\r\n  <<: [*x, {f: 2}]\r\n  b: |\r\n    "
         "text\r\n",
         "---\n- {type: linear}  # why\n- ? k\n  : !!str \"v\\n\"\n...\n"}}}};
}

}  // namespace lockstep::test
