#include "launcher/job_file/value_schema.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;
using enum ParamType;

// These match spellings that ReadValue accepts, but that YAML 1.1 or 1.2 reads as strings.
constexpr const char* kYesOrNo = "[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF";
constexpr const char* kNumber = "[-+]?[.]?[0-9][0-9_.]*([eE][-+]?[0-9]+)?";
constexpr const char* kTime = "([0-9.]+ *(ns|us|ms|s|m|h) *)+";

Json Bound(double value) {
  return value == std::trunc(value) && std::abs(value) < 0x1p53 ? Json(static_cast<int64_t>(value))
                                                                : Json(value);
}

// Matches a value of the JSON type `type`, or a string that matches one of `spellings`.
Json Spelt(const Param& param, const char* type, const Strings& spellings) {
  Json schema = {{"type", Json::array({type, "string"})},
                 {"pattern", absl::StrCat("^(", absl::StrJoin(spellings, "|"), ")$")},
                 {"patternErrorMessage", absl::StrCat("Must be ", DescribeParam(param), ".")}};
  const auto& [min, max, excludes_min, excludes_max] = param.bounds;
  if (std::isfinite(min)) schema[excludes_min ? "exclusiveMinimum" : "minimum"] = Bound(min);
  if (std::isfinite(max)) schema[excludes_max ? "exclusiveMaximum" : "maximum"] = Bound(max);
  return schema;
}

// Matches one value, or one item of a list. Any of `words` is accepted in its place.
Json ScalarSchema(const Param& param, Strings words) {
  switch (param.type) {
    case kBool:
      words.emplace_back(kYesOrNo);
      return Spelt(param, "boolean", words);
    case kInt:
    case kInts:
    case kIntPair:
      words.emplace_back(kNumber);
      return Spelt(param, "integer", words);
    case kSeconds:
      words.emplace_back(kTime);
      [[fallthrough]];
    case kFloat:
    case kFloats:
      words.emplace_back(kNumber);
      return Spelt(param, "number", words);
    case kString:
    case kPath:
      if (!words.empty()) return {{"type", Json::array({"string"})}, {"enum", words}};
      return {{"type", Json::array({"string", "number"})}, {"minLength", 1}};
    case kStrings:
      break;
  }
  return {{"type", Json::array({"string", "number"})}};
}

}  // namespace

Json ValueSchema(const Param& param) {
  Json schema = ScalarSchema(param, param.words);
  if (!param.words.empty() && !schema.contains("enum")) schema["examples"] = param.words;
  const ParamType type = param.type;
  if (type == kInts || type == kIntPair || type == kFloats || type == kStrings) {
    schema["type"].push_back("array");
    schema["items"] = ScalarSchema(param, {});
    if (type != kStrings) schema["minItems"] = type == kIntPair ? 2 : 1;
    if (type == kIntPair) schema["maxItems"] = 2;
  }
  if (const std::optional<Attr>& value = param.default_value) {
    schema["default"] = type == kSeconds
                            ? Json(WriteValue(param, *CheckParam(param, *value)).text)
                            : std::visit([](const auto& held) { return Json(held); }, *value);
  }
  return schema;
}

}  // namespace lockstep
