#include "launcher/job_file/section.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "core/base/text.h"
#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

using Kind = YamlNode::Kind;

// Inside braces, a comma starts a new key, and a colon without a space does not end one.
std::string AdviceForKey(const std::string& key, const Strings& known) {
  if (key.find_first_of(":=") != std::string::npos) {
    return "write 'key: value', with a space after the colon";
  }
  if (key.ends_with(')')) return "write lists in square brackets, as in [2, 2]";
  if (!key.empty() && absl::ascii_isdigit(key[0])) {
    return "write numbers without commas, and lists in square brackets";
  }
  return Suggest(key, known);
}

}  // namespace

absl::StatusOr<Section> Section::Of(YamlNode& node, std::string title) {
  if (node.is(Kind::kMap)) return Section(node, std::move(title));
  return Invalid(
      node.origin, ": ", title, " must be a map of keys and values",
      node.is(Kind::kScalar) ? ", as in {type: NAME}, with a space after each colon" : "");
}

std::string Section::OriginOf(std::string_view key) const {
  return Get(key) != nullptr ? Get(key)->origin : origin();
}

bool Section::IsFromSetting(std::string_view key) const {
  return (Get(key) != nullptr ? Get(key) : node_)->is_from_setting;
}

YamlNode* Section::Get(std::string_view key) const {
  YamlNode* entry = node_->Find(key);
  return entry != nullptr && !entry->is(Kind::kNull) ? entry : nullptr;
}

absl::StatusOr<Section> Section::Require(std::string_view key) const {
  if (Get(key) == nullptr) return Missing(key, "add it");
  return Of(*Get(key), TitleOf(key));
}

void Section::AddEmptyIfAbsent(const std::string& key) {
  if (Get(key) == nullptr) node_->Put({.kind = Kind::kMap, .key = key, .origin = origin()});
}

absl::StatusOr<Attrs> Section::Read(const Keys& keys) {
  LS_TRY(CheckKeys(keys));
  Attrs attrs;
  std::vector<YamlNode> resolved;
  for (const auto& [param, meaning] : keys.settings) {
    const YamlNode* entry = Get(param.name);
    if (entry == nullptr && param.required) {
      return Missing(param.name, "set it to " + DescribeParam(param));
    }
    if (entry == nullptr && !param.default_value) continue;
    // A blank value is probably a mistake, and PyTorch's None seldom means the default.
    if (const YamlNode* blank = node_->Find(param.name); !entry && blank && !blank->deletes) {
      return Invalid(blank->origin, ": '", param.name, "' has no value; set it to ",
                     DescribeParam(param), ", or remove it for the default");
    }
    LS_TRY_ASSIGN(Attr value, entry != nullptr ? ReadValue(param, *entry)
                                               : CheckParam(param, *param.default_value));
    resolved.push_back(WriteValue(param, value));
    resolved.back().origin = OriginOf(param.name);
    resolved.back().is_from_setting = IsFromSetting(param.name);
    attrs.Set(param.name, std::move(value));
  }
  for (const Keys::Part& part : keys.parts) {
    if (YamlNode* entry = Get(part.name)) resolved.push_back(std::move(*entry));
  }
  node_->children = std::move(resolved);
  return attrs;
}

absl::StatusOr<std::string> Section::Peek(const Param& param) const {
  if (const YamlNode* entry = Get(param.name)) {
    LS_TRY_ASSIGN(const Attr value, ReadValue(param, *entry));
    return std::get<std::string>(value);
  }
  if (param.default_value) return std::get<std::string>(*param.default_value);
  for (const YamlNode& entry : node_->children) {  // Look for a misspelling of the key.
    if (entry.key == param.name || !Suggest(entry.key, {&param.name, 1}).ends_with('?')) continue;
    return Invalid(entry.origin, ": unknown key '", entry.key, "' in ", title_, "; did you mean '",
                   param.name, ": ...'?");
  }
  return Missing(param.name, "set it to " + DescribeParam(param));
}

absl::Status Section::CheckKeys(const Keys& keys) const {
  Strings known;
  for (const Keys::Setting& setting : keys.settings) known.push_back(setting.param.name);
  for (const Keys::Part& part : keys.parts) known.push_back(part.name);
  for (const YamlNode& entry : node_->children) {
    if (std::ranges::count(known, entry.key) > 0) continue;
    return Invalid(entry.origin, ": unknown key '", entry.key, "' in ", title_, "; ",
                   AdviceForKey(entry.key, known));
  }
  return absl::OkStatus();
}

absl::Status Section::Missing(std::string_view key, std::string_view advice) const {
  return Invalid(origin(), ": ", title_, " has no '", key, "'; ", advice);
}

std::string Section::TitleOf(std::string_view key) const {
  return title_ == kRootTitle ? std::string(key) : absl::StrCat(title_, ".", key);
}

}  // namespace lockstep
