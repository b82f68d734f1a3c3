#include "core/base/params.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

std::string DescribeBounds(const Bounds& bounds) {
  const auto number = [](double value) {
    return value == std::trunc(value) ? FormatCount(static_cast<int64_t>(value))
                                      : FormatNumber(value);
  };
  Strings limits;
  if (std::isfinite(bounds.min)) {
    limits.push_back((bounds.excludes_min ? "above " : "at least ") + number(bounds.min));
  }
  if (std::isfinite(bounds.max)) {
    limits.push_back((bounds.excludes_max ? "below " : "at most ") + number(bounds.max));
  }
  return limits.empty() ? "" : absl::StrCat(" (", absl::StrJoin(limits, " and "), ")");
}

bool Within(const Bounds& bounds, double value) {
  return std::isfinite(value) && (bounds.excludes_min ? value > bounds.min : value >= bounds.min) &&
         (bounds.excludes_max ? value < bounds.max : value <= bounds.max);
}

Attr Widen(ParamType type, Attr value) {
  using enum ParamType;
  if (const auto* whole = std::get_if<int64_t>(&value)) {
    if (type == kInts) return Ints{*whole};
    if (type == kIntPair) return Ints{*whole, *whole};
    if (type != kInt) value = static_cast<double>(*whole);
  }
  if (const auto* real = std::get_if<double>(&value); real && type == kFloats) return Floats{*real};
  if (const auto* text = std::get_if<std::string>(&value); text && type == kStrings) {
    return Strings{*text};
  }
  return value;
}

template <typename T>
bool IsNumberWithin(const Attr& value, const Bounds& bounds) {
  return std::holds_alternative<T>(value) && Within(bounds, std::get<T>(value));
}

template <typename List>
bool IsListWithin(const Attr& value, const Bounds& bounds) {
  const List* list = std::get_if<List>(&value);
  return list != nullptr && !list->empty() &&
         std::ranges::all_of(*list, [&](double x) { return Within(bounds, x); });
}

bool Accepts(const Param& param, const Attr& value) {
  const auto* text = std::get_if<std::string>(&value);
  if (text != nullptr && !param.words.empty()) return std::ranges::count(param.words, *text) > 0;
  switch (param.type) {
    using enum ParamType;
    case kBool:
      return std::holds_alternative<bool>(value);
    case kInt:
      return IsNumberWithin<int64_t>(value, param.bounds);
    case kFloat:
    case kSeconds:
      return IsNumberWithin<double>(value, param.bounds);
    case kString:
    case kPath:
      return text != nullptr && !text->empty();
    case kInts:
      return IsListWithin<Ints>(value, param.bounds);
    case kIntPair:
      return IsListWithin<Ints>(value, param.bounds) && std::get<Ints>(value).size() == 2;
    case kFloats:
      return IsListWithin<Floats>(value, param.bounds);
    case kStrings:
      return std::holds_alternative<Strings>(value);
  }
  return false;
}

std::string_view DescribeType(ParamType type) {
  switch (type) {
    using enum ParamType;
    case kBool:
      return "true or false";
    case kInt:
      return "a whole number";
    case kFloat:
      return "a finite number";
    case kString:
      return "a name";
    case kInts:
      return "a list of whole numbers";
    case kFloats:
      return "a finite number or a list of them";
    case kStrings:
      return "a list of names";
    case kIntPair:
      return "a whole number or [height, width]";
    case kPath:
      return "a file's path";
    case kSeconds:
      return "a time such as 10s, 500ms or 2m";
  }
  return "";
}

}  // namespace

Param Required(std::string name, ParamType type, Bounds bounds) {
  return {.name = std::move(name), .type = type, .bounds = bounds, .required = true};
}

Param Optional(std::string name, ParamType type, Bounds bounds) {
  return {.name = std::move(name), .type = type, .bounds = bounds};
}

Param Flag(std::string name, bool default_value) {
  return {std::move(name), ParamType::kBool, default_value};
}

Param Choice(std::string name, Strings words) {
  return {std::move(name), ParamType::kString, words.front(), {}, std::move(words)};
}

std::string DescribeParam(const Param& param) {
  std::string words = absl::StrJoin(param.words, " or ");
  if (param.type == ParamType::kString && !words.empty()) return words;
  return absl::StrCat(DescribeType(param.type), DescribeBounds(param.bounds),
                      words.empty() ? "" : " or ", words);
}

absl::StatusOr<Attr> CheckParam(const Param& param, Attr value) {
  value = Widen(param.type, std::move(value));
  if (!Accepts(param, value)) return Invalid("'", param.name, "' must be ", DescribeParam(param));
  return value;
}

absl::StatusOr<Attrs> CompleteAttrs(std::span<const Param> params, const Attrs& given) {
  Strings names;
  for (const Param& param : params) names.push_back(param.name);
  for (const auto& [name, value] : given.entries()) {
    if (std::ranges::count(names, name) == 0) {
      return Invalid("unknown setting '", name, "'; ", Suggest(name, names));
    }
  }
  Attrs complete;
  for (const Param& param : params) {
    if (given.Has(param.name) || param.default_value) {
      const Attr& value = given.Has(param.name) ? given.Get(param.name) : *param.default_value;
      LS_TRY_ASSIGN(Attr checked, CheckParam(param, value));
      complete.Set(param.name, std::move(checked));
    } else if (param.required) {
      return Invalid("'", param.name, "' is missing; set it to ", DescribeParam(param));
    }
  }
  return complete;
}

}  // namespace lockstep
