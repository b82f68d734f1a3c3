#include "launcher/commands/prediction_table.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "core/base/text.h"
#include "core/data/formats/text_encoding.h"
#include "core/files/input_files.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

constexpr int64_t kMostClassColumns = 100;

bool IsNegativeNumber(std::string_view text) {
  return text.size() > 1 && text[0] == '-' && absl::ascii_isdigit(text[1]) &&
         text.find_first_not_of("0123456789.", 1) == std::string_view::npos;
}

// A spreadsheet would run text that starts as a formula does, unless an apostrophe comes first.
bool StartsAsFormula(std::string_view text) {
  const std::string_view start = absl::StripLeadingAsciiWhitespace(text).substr(0, 1);
  return !start.empty() && absl::StrContains("=+-@", start) && !IsNegativeNumber(text);
}

std::string QuoteForCsv(const std::string& cell) {
  if (cell.find_first_of("\",;\t\r\n") == std::string::npos) return cell;
  return absl::StrCat("\"", absl::StrReplaceAll(cell, {{"\"", "\"\""}}), "\"");
}

std::string FormatProbability(double probability) { return absl::StrFormat("%.6g", probability); }

// Writes an array as JSON's nested lists.
void AppendNested(std::span<const int32_t> values, std::span<const int64_t> shape,
                  std::string& text) {
  if (shape.empty()) return absl::StrAppend(&text, values.front());
  const size_t stride = values.size() / shape.front();
  for (int64_t i = 0; i < shape.front(); ++i) {
    text += i == 0 ? '[' : ',';
    AppendNested(values.subspan(i * stride, stride), shape.subspan(1), text);
  }
  text += ']';
}

// The start of a version 1 file of int32 with several axes.
std::string NpyHeader(const Shape& shape) {
  constexpr std::string_view kMagic("\x93NUMPY\x01\x00", 8);
  constexpr size_t kAlignment = 64;
  std::string dict = absl::StrCat("{'descr': '<i4', 'fortran_order': False, 'shape': (",
                                  absl::StrJoin(shape, ", "), "), }");
  dict.append(kAlignment - (kMagic.size() + 2 + dict.size()) % kAlignment, ' ').back() = '\n';
  const auto length = static_cast<uint16_t>(dict.size());
  return absl::StrCat(kMagic, BytesOf(std::span(&length, 1)), dict);
}

}  // namespace

PredictionTable::PredictionTable(Format format, const std::string& loss, Shape output,
                                 bool classes_first, DataRecord record)
    : format_(format),
      kind_(loss == "cross_entropy"     ? Kind::kOneOfMany
            : loss == "bce_with_logits" ? Kind::kYesOrNo
                                        : Kind::kNumber),
      record_(std::move(record)),
      classes_first_(classes_first),
      columns_({"id"}) {
  if (kind_ == Kind::kOneOfMany && !output.empty()) {
    const auto axis = classes_first ? output.begin() : output.end() - 1;
    outputs_each_ = *axis;
    output.erase(axis);
  }
  count_ = NumElements(output);
  // A model may have more outputs than the data has classes; those are never the answer.
  const int64_t named = std::ssize(record_.class_names);
  if (kind_ == Kind::kOneOfMany)
    classes_ = named > 0 ? std::min(named, outputs_each_) : outputs_each_;
  const bool has_masks =
      record_.images.has_masks ||
      (kind_ == Kind::kYesOrNo && output.size() > 2 && output == Batched(1, record_.target_shape));
  if (kind_ != Kind::kNumber && output.size() > 1 && (classes_first || has_masks)) {
    map_shape_ = has_masks ? record_.target_shape : output;
    if (NumElements(map_shape_) != count_) map_shape_ = output;
    columns_.emplace_back("prediction");
    return;
  }
  if (kind_ == Kind::kYesOrNo && count_ == 1) classes_ = 2;
  lists_classes_ = classes_ * count_ <= kMostClassColumns;

  const bool has_names = std::ssize(record_.target_columns) == count_;
  for (int64_t i = 0; i < count_; ++i) {
    std::string suffix;
    if (count_ > 1) suffix = "_" + (has_names ? record_.target_columns[i] : absl::StrCat(i));
    columns_.push_back("prediction" + suffix);
    if (kind_ != Kind::kNumber) columns_.push_back("probability" + suffix);
    for (int64_t number = 0; lists_classes_ && number < classes_; ++number) {
      columns_.push_back(absl::StrCat("probability", suffix, "_", ClassCell(number).value));
    }
  }
}

std::string PredictionTable::Header(int64_t samples) const {
  if (format_ == Format::kNpy) return NpyHeader(Batched(samples, map_shape_));
  if (format_ == Format::kJsonLines) return "";
  std::string header;
  for (const std::string& column : columns_) absl::StrAppend(&header, QuoteForCsv(column), ",");
  header.back() = '\n';
  return header;
}

absl::StatusOr<std::string> PredictionTable::Row(int64_t number, std::optional<std::string_view> id,
                                                 std::span<const float> outputs) {
  std::vector<Cell> cells = {{id ? std::string(*id) : absl::StrCat(number), id.has_value()}};
  std::vector<float> moved;
  if (classes_first_) {
    moved.resize(outputs.size());
    for (int64_t i = 0; i < std::ssize(moved); ++i)
      moved[i] = outputs[i % outputs_each_ * count_ + i / outputs_each_];
    outputs = moved;
  }
  if (has_maps()) {
    const std::vector<int32_t> map = ChooseMap(outputs);
    if (format_ == Format::kNpy) return std::string(BytesOf(std::span(map)));
    AppendNested(map, map_shape_, cells.emplace_back().value);
  }
  for (int64_t i = 0; i < count_ && !has_maps(); ++i) {
    if (kind_ == Kind::kOneOfMany) {
      AddClass(outputs.subspan(i * outputs_each_, classes_), cells);
    } else if (kind_ == Kind::kNumber) {
      AddNumber(i, outputs[i], cells);
    } else if (count_ == 1) {
      // The sigmoid of a logit is its softmax against a logit of 0.
      AddClass(std::array{0.0F, outputs[i]}, cells);
    } else {
      AddLabel(outputs[i], cells);
    }
  }
  if (format_ == Format::kCsv) return FormatCsv(cells);
  return FormatJson(cells);
}

Strings PredictionTable::Notes() const {
  Strings changed;
  if (changed_ids_ > 0) changed.push_back(Plural(changed_ids_, "id"));
  if (changed_classes_ > 0) changed.push_back(Plural(changed_classes_, "prediction"));
  if (changed.empty()) return {};
  return {
      absl::StrCat(absl::StrJoin(changed, " and "),
                   " got a leading apostrophe, which keeps a spreadsheet from running text that ",
                   "starts with =, +, - or @; for the exact text, use --output NAME.jsonl")};
}

PredictionTable::Cell PredictionTable::ClassCell(int64_t number) const {
  const Strings& names = record_.class_names;
  return number < std::ssize(names) ? Cell{names[number], true} : Cell{absl::StrCat(number)};
}

void PredictionTable::AddClass(std::span<const float> logits, std::vector<Cell>& cells) const {
  const auto best = std::ranges::max_element(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - *best);
  cells.push_back(ClassCell(best - logits.begin()));
  cells.push_back({FormatProbability(1 / total)});
  if (!lists_classes_) return;
  for (const double logit : logits)
    cells.push_back({FormatProbability(std::exp(logit - *best) / total)});
}

// Among several labels, each is a class of its own, so its probability is that of a 1.
void PredictionTable::AddLabel(float logit, std::vector<Cell>& cells) const {
  cells.push_back(ClassCell(logit > 0 ? 1 : 0));
  cells.push_back({FormatProbability(1 / (1 + std::exp(-double{logit})))});
}

void PredictionTable::AddNumber(int64_t index, float output, std::vector<Cell>& cells) const {
  if (const std::optional<Normalization>& scale = record_.target_normalization) {
    const double mean = scale->mean[index * std::ssize(scale->mean) / count_];
    const double unit = scale->std[index * std::ssize(scale->std) / count_];
    const double value = mean + unit * output;
    // As many digits as the output has, and more where a large mean would swallow them.
    const double swallowed = std::log10(std::max(1.0, std::abs(value) / unit));
    cells.push_back(
        {absl::StrFormat("%.*g", std::min(17, 8 + static_cast<int>(swallowed)), value)});
    return;
  }
  std::array<char, 32> text;
  cells.push_back({std::string(text.data(), std::to_chars(text.begin(), text.end(), output).ptr)});
}

std::vector<int32_t> PredictionTable::ChooseMap(std::span<const float> logits) const {
  std::vector<int32_t> map(count_);
  for (int64_t i = 0; i < count_; ++i) {
    const std::span<const float> pixel = logits.subspan(i * outputs_each_, classes_);
    map[i] = kind_ == Kind::kYesOrNo
                 ? static_cast<int32_t>(logits[i] > 0)
                 : static_cast<int32_t>(std::ranges::max_element(pixel) - pixel.begin());
  }
  return map;
}

std::string PredictionTable::FormatCsv(const std::vector<Cell>& cells) {
  std::string line;
  for (const Cell& cell : cells) {
    const bool is_changed = cell.is_text && StartsAsFormula(cell.value);
    if (is_changed) ++(&cell == &cells.front() ? changed_ids_ : changed_classes_);
    absl::StrAppend(&line, QuoteForCsv(is_changed ? "'" + cell.value : cell.value), ",");
  }
  line.back() = '\n';
  return line;
}

absl::StatusOr<std::string> PredictionTable::FormatJson(const std::vector<Cell>& cells) const {
  if (const std::string& id = cells.front().value; !IsUtf8(id)) {
    return Invalid("the id '", absl::CHexEscape(id), "' is not UTF-8, which JSON needs; ",
                   "rename it, give a CSV file's 'encoding', or write a .csv file");
  }
  const auto quote = [](const std::string& text) {
    return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false,
                                     nlohmann::json::error_handler_t::replace);
  };
  std::string line;
  for (size_t i = 0; i < cells.size(); ++i) {
    absl::StrAppend(&line, i == 0 ? "{" : ",", quote(columns_[i]), ":",
                    cells[i].is_text ? quote(cells[i].value) : cells[i].value);
  }
  return line + "}\n";
}

}  // namespace lockstep
