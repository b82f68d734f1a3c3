#include "launcher/job_file/values.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

using Kind = YamlNode::Kind;

std::optional<bool> ParseBool(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::string WithoutSeparators(const std::string& text) {
  return text.starts_with('_') ? text : absl::StrReplaceAll(text, {{"_", ""}});
}

std::optional<double> ParseFloat(const std::string& text) {
  double value = 0;
  if (!absl::SimpleAtod(WithoutSeparators(text), &value)) return std::nullopt;
  return value;
}

// 1e5 and 128.0 are whole numbers too.
std::optional<int64_t> ParseInt(const std::string& text) {
  if (int64_t value = 0; absl::SimpleAtoi(WithoutSeparators(text), &value)) return value;
  const std::optional<double> real = ParseFloat(text);
  if (!real || *real != std::trunc(*real) || std::abs(*real) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(*real);
}

std::optional<double> ParseSeconds(const std::string& text) {
  absl::Duration duration;
  if (!absl::ParseDuration(absl::StrReplaceAll(text, {{" ", ""}}), &duration)) {
    return ParseFloat(text);
  }
  return absl::ToDoubleSeconds(duration);
}

std::optional<std::string> ParseString(const std::string& text) { return text; }

template <typename T>
using Parser = std::optional<T> (*)(const std::string&);

template <typename T>
std::optional<Attr> ParseOne(const YamlNode& node, Parser<T> parse) {
  return node.is(Kind::kScalar) ? std::optional<Attr>(parse(node.text)) : std::nullopt;
}

template <typename T>
std::optional<Attr> ParseOneOrList(const YamlNode& node, Parser<T> parse) {
  if (!node.is(Kind::kList)) return ParseOne(node, parse);
  std::vector<T> list;
  for (const YamlNode& item : node.children) {
    const std::optional<T> value = item.is(Kind::kScalar) ? parse(item.text) : std::nullopt;
    if (!value) return std::nullopt;
    list.push_back(*value);
  }
  return list;
}

std::optional<Attr> Parse(const Param& param, const YamlNode& node) {
  if (node.is(Kind::kScalar) && std::ranges::count(param.words, node.text) > 0) return node.text;
  switch (param.type) {
    using enum ParamType;
    case kBool:
      return ParseOne(node, ParseBool);
    case kInt:
      return ParseOne(node, ParseInt);
    case kFloat:
      return ParseOne(node, ParseFloat);
    case kSeconds:
      return ParseOne(node, ParseSeconds);
    case kString:
    case kPath:
      return ParseOne(node, ParseString);
    case kInts:
    case kIntPair:
      return ParseOneOrList(node, ParseInt);
    case kFloats:
      return ParseOneOrList(node, ParseFloat);
    case kStrings:
      return ParseOneOrList(node, ParseString);
  }
  return std::nullopt;
}

std::string Quote(const YamlNode& node) {
  if (node.is(Kind::kScalar)) return absl::StrCat("'", node.text.substr(0, 80), "'");
  if (!node.is(Kind::kList)) return "a map";
  return absl::StrCat("[",
                      absl::StrJoin(node.children, ", ",
                                    [](std::string* out, const YamlNode& item) {
                                      *out += item.is(Kind::kScalar) ? item.text : "...";
                                    })
                          .substr(0, 80),
                      "]");
}

YamlNode Scalar(std::string text, bool quoted = false) {
  return {.kind = Kind::kScalar, .text = std::move(text), .quoted = quoted};
}

YamlNode Write(bool value) { return Scalar(value ? "true" : "false"); }
YamlNode Write(int64_t value) { return Scalar(absl::StrCat(value)); }

// YAML 1.1 readers take a number with no point, such as 1e-05, for text.
YamlNode Write(double value) {
  std::string text = FormatNumber(value);
  if (!absl::StrContains(text, '.')) text.insert(std::min(text.find('e'), text.size()), ".0");
  return Scalar(text);
}

YamlNode Write(const std::string& value) {
  return Scalar(value, ParseFloat(value).has_value() || ParseBool(value).has_value());
}

template <typename T>
YamlNode Write(const std::vector<T>& values) {
  YamlNode list = {.kind = Kind::kList};
  for (const T& value : values) list.children.push_back(Write(value));
  return list;
}

}  // namespace

absl::StatusOr<std::string> ExpandPath(const std::string& path) {
  std::string expanded = path == "~" || path.starts_with("~/") ? "${HOME}" + path.substr(1) : path;
  for (size_t at = 0; (at = expanded.find("${", at)) != std::string::npos;) {
    if (at > 0 && expanded[at - 1] == '$') {
      expanded.erase(at++, 1);
      continue;
    }
    const size_t end = expanded.find('}', at);
    if (end == std::string::npos) return Invalid("'${' has no '}' in ", path);
    const std::string name = expanded.substr(at + 2, end - at - 2);
    const char* value = std::getenv(name.c_str());
    if (value == nullptr) {
      return Invalid("the variable ", name, " in ", path, " is not set; export it");
    }
    expanded.replace(at, end + 1 - at, value);
    at += std::string_view(value).size();
  }
  return expanded;
}

absl::StatusOr<Attr> ReadValue(const Param& param, const YamlNode& node) {
  std::optional<Attr> parsed = Parse(param, node);
  if (parsed && param.type == ParamType::kPath) {
    LS_TRY_ASSIGN(const std::string path, At(node.origin, ExpandPath(node.text)));
    std::error_code ignored;  // On an error the path is empty, which CheckParam refuses.
    parsed = std::filesystem::absolute(path, ignored).string();
  }
  if (parsed) {
    if (absl::StatusOr<Attr> value = CheckParam(param, *parsed); value.ok()) return value;
  }
  return Invalid(node.origin, ": '", param.name, "' must be ", DescribeParam(param), ", not ",
                 Quote(node));
}

YamlNode WriteValue(const Param& param, const Attr& value) {
  YamlNode node = param.type == ParamType::kSeconds
                      ? Scalar(absl::FormatDuration(absl::Seconds(std::get<double>(value))))
                      : std::visit([](const auto& held) { return Write(held); }, value);
  if (param.type == ParamType::kPath) absl::StrReplaceAll({{"${", "$${"}}, &node.text);
  node.key = param.name;
  return node;
}

}  // namespace lockstep
