#include "launcher/commands/prediction_table.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace lockstep {
namespace {

bool IsNegativeNumber(std::string_view text) {
  return text.size() > 1 && text[0] == '-' && absl::ascii_isdigit(text[1]) &&
         text.find_first_not_of("0123456789.", 1) == std::string_view::npos;
}

// A spreadsheet would run text that starts as a formula does, unless an apostrophe comes first.
std::string FormatText(std::string_view text) {
  const std::string_view start = absl::StripLeadingAsciiWhitespace(text).substr(0, 1);
  const bool is_formula = !start.empty() && absl::StrContains("=+-@", start);
  std::string cell = absl::StrCat(is_formula && !IsNegativeNumber(text) ? "'" : "", text);
  if (cell.find_first_of("\",;\t\r\n") == std::string::npos) return cell;
  return absl::StrCat("\"", absl::StrReplaceAll(cell, {{"\"", "\"\""}}), "\"");
}

std::string FormatProbability(double probability) { return absl::StrFormat("%.6g", probability); }

}  // namespace

PredictionTable::PredictionTable(const std::string& loss, const Shape& output, DataRecord record)
    : kind_(loss == "cross_entropy"     ? Kind::kOneOfMany
            : loss == "bce_with_logits" ? Kind::kYesOrNo
                                        : Kind::kNumber),
      outputs_each_(kind_ == Kind::kOneOfMany && !output.empty() ? output.back() : 1),
      count_(NumElements(output) / outputs_each_),
      record_(std::move(record)) {}

std::string PredictionTable::Header() const {
  std::string header = "id";
  const bool has_names = std::ssize(record_.target_columns) == count_;
  for (int64_t i = 0; i < count_; ++i) {
    std::string suffix;
    if (count_ > 1) suffix = "_" + (has_names ? record_.target_columns[i] : absl::StrCat(i));
    absl::StrAppend(&header, ",", FormatText("prediction" + suffix));
    if (kind_ != Kind::kNumber) absl::StrAppend(&header, ",", FormatText("probability" + suffix));
  }
  return header + "\n";
}

std::string PredictionTable::Row(std::string_view id, std::span<const float> outputs) const {
  std::string row = FormatText(id);
  for (int64_t i = 0; i < count_; ++i) {
    absl::StrAppend(&row, ",",
                    kind_ == Kind::kNumber ? FormatNumberAt(i, outputs[i])
                    : kind_ == Kind::kYesOrNo
                        ? FormatYesOrNo(outputs[i])
                        : FormatOneOfMany(outputs.subspan(i * outputs_each_, outputs_each_)));
  }
  return row + "\n";
}

std::string PredictionTable::FormatClass(int64_t number) const {
  const Strings& names = record_.class_names;
  return number < std::ssize(names) ? FormatText(names[number]) : absl::StrCat(number);
}

// A model may have more outputs than the data has classes; those are never the answer.
std::string PredictionTable::FormatOneOfMany(std::span<const float> logits) const {
  const size_t named = record_.class_names.size();
  if (named > 0 && named < logits.size()) logits = logits.first(named);
  const auto best = std::ranges::max_element(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - *best);
  return FormatClass(best - logits.begin()) + "," + FormatProbability(1 / total);
}

std::string PredictionTable::FormatYesOrNo(float logit) const {
  return FormatClass(logit > 0 ? 1 : 0) + "," +
         FormatProbability(1 / (1 + std::exp(-std::abs(double{logit}))));
}

std::string PredictionTable::FormatNumberAt(int64_t index, float output) const {
  if (const std::optional<Normalization>& scale = record_.target_normalization) {
    const double mean = scale->mean[index * std::ssize(scale->mean) / count_];
    const double unit = scale->std[index * std::ssize(scale->std) / count_];
    const double value = mean + unit * output;
    // As many digits as the output has, and more where a large mean would swallow them.
    const double swallowed = std::log10(std::max(1.0, std::abs(value) / unit));
    return absl::StrFormat("%.*g", std::min(17, 8 + static_cast<int>(swallowed)), value);
  }
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.begin(), text.end(), output).ptr};
}

}  // namespace lockstep
