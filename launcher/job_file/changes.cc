#include "launcher/job_file/changes.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace lockstep {
namespace {

using Kind = YamlNode::Kind;

bool HasNestedMaps(const YamlNode& node) {
  return node.is(Kind::kMap) || std::ranges::any_of(node.children, HasNestedMaps);
}

std::string TextOf(const YamlNode& node) {
  if (node.is(Kind::kNull)) return "nothing";
  if (node.is(Kind::kScalar)) return node.text;
  std::vector<std::string> parts;
  for (const YamlNode& child : node.children) {
    if (child.is(Kind::kNull)) continue;
    parts.push_back(node.is(Kind::kMap) ? child.key + ": " + TextOf(child) : TextOf(child));
  }
  const std::string joined = absl::StrJoin(parts, ", ");
  return node.is(Kind::kMap) ? "{" + joined + "}" : "[" + joined + "]";
}

void Compare(const std::string& key, const YamlNode& before, const YamlNode& after,
             const std::string& outer_origin, std::vector<Change>& changes) {
  const YamlNode absent;
  const std::string& origin = after.origin.empty() ? outer_origin : after.origin;
  const auto compare = [&](const std::string& name, const YamlNode* was, const YamlNode* is) {
    Compare(key.empty() ? name : key + "." + name, was != nullptr ? *was : absent,
            is != nullptr ? *is : absent, origin, changes);
  };
  if (before.is(Kind::kMap) && after.is(Kind::kMap)) {
    for (const YamlNode& entry : after.children) compare(entry.key, before.Find(entry.key), &entry);
    for (const YamlNode& entry : before.children) {
      if (after.Find(entry.key) == nullptr) compare(entry.key, &entry, nullptr);
    }
  } else if (before.is(Kind::kList) && after.is(Kind::kList) && HasNestedMaps(after)) {
    const auto item = [](const YamlNode& list, size_t i) {
      return i < list.children.size() ? &list.children[i] : nullptr;
    };
    for (size_t i = 0; i < std::max(before.children.size(), after.children.size()); ++i) {
      compare(absl::StrCat(i), item(before, i), item(after, i));
    }
  } else if (TextOf(before) != TextOf(after)) {
    changes.push_back({key, TextOf(before), TextOf(after), origin});
    for (const YamlNode& entry : (before.is(Kind::kMap) ? before : after).children) {
      if (!entry.key.empty() && !entry.is(Kind::kNull))
        changes.back().inner_keys.push_back(entry.key);
    }
  }
}

}  // namespace

bool Change::IsUnder(std::string_view section) const {
  return key == section || key.starts_with(absl::StrCat(section, "."));
}

bool Change::IsOfFirstWeights() const {
  return key == "model.weights" || key == "model.pretrained" || key == "model.adapter" ||
         key == "model.graph";  // Graphs are compared by their contents.
}

std::string Change::Describe() const { return absl::StrCat(key, " from ", before, " to ", after); }

std::vector<Change> FindChanges(const YamlNode& before, const YamlNode& after) {
  std::vector<Change> changes;
  Compare("", before, after, "", changes);
  return changes;
}

}  // namespace lockstep
