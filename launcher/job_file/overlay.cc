#include "launcher/job_file/overlay.h"

#include <algorithm>
#include <filesystem>
#include <ranges>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/base/file.h"
#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Kind = YamlNode::Kind;

constexpr size_t kMaxExtends = 32;

bool GivesValue(const YamlNode& map, std::string_view key) {
  return map.Find(key) != nullptr && !map.Find(key)->is(Kind::kNull);
}

// An overlay that changes a map's type or format replaces the whole map, since the other keys
// belong to the old type.
bool ChangesType(const YamlNode& base, const YamlNode& overlay) {
  return std::ranges::any_of(Strings{"type", "format"}, [&](const std::string& key) {
    return GivesValue(base, key) && GivesValue(overlay, key) &&
           base.Find(key)->text != overlay.Find(key)->text;
  });
}

// data.eval is either a split or a set of files. An overlay that chooses one form drops the keys of
// the other. Only max_samples is valid in both.
void ClearOtherKindOfSource(YamlNode& base, const YamlNode& overlay) {
  const bool names_files =
      GivesValue(overlay, "format") || GivesValue(overlay, "path") || GivesValue(overlay, "inputs");
  if (overlay.key != "eval" || GivesValue(overlay, "split") == names_files) return;
  std::erase_if(base.children, [&](const YamlNode& entry) {
    return names_files ? entry.key == "split" : entry.key != "max_samples";
  });
}

void MarkDeletions(YamlNode& overlay) {
  overlay.deletes = overlay.is(Kind::kNull);
  if (overlay.is(Kind::kMap)) std::ranges::for_each(overlay.children, MarkDeletions);
}

// Returns whether a --set, which is a chain of maps down to its value, ends in a null.
bool Deletes(const YamlNode& setting) {
  return setting.deletes ||
         (setting.is(Kind::kMap) && setting.children.size() == 1 && Deletes(setting.children[0]));
}

absl::Status Merge(YamlNode& base, const YamlNode& overlay);

// A map with numbers for keys changes those items of a list, as in model.layers.0.stride=2.
absl::Status MergeIntoList(YamlNode& list, const YamlNode& overlay) {
  for (const YamlNode& entry : overlay.children) {
    size_t index = 0;
    if (!absl::SimpleAtoi(entry.key, &index) || index >= list.children.size()) {
      return Invalid(entry.origin, ": '", overlay.key, "' is a list of ", list.children.size(),
                     "; give a whole list, or an item's number from 0, not '", entry.key, "'");
    }
    LS_TRY(Merge(list.children[index], entry));
  }
  return absl::OkStatus();
}

// A null stays in the tree, where it reads as absent, so that a misspelt key is still caught.
absl::Status Merge(YamlNode& base, const YamlNode& overlay) {
  if (base.is(Kind::kList) && overlay.is(Kind::kMap)) return MergeIntoList(base, overlay);
  if (!base.is(Kind::kMap) || !overlay.is(Kind::kMap) || ChangesType(base, overlay)) {
    base = overlay;
    return absl::OkStatus();
  }
  for (const auto& [one, other] :
       {std::pair{"steps", "epochs"}, {"warmup_steps", "warmup_ratio"}}) {
    if (!GivesValue(overlay, one) && !GivesValue(overlay, other)) continue;
    std::erase_if(base.children, [&](const YamlNode& e) { return e.key == one || e.key == other; });
  }
  ClearOtherKindOfSource(base, overlay);
  for (const YamlNode& entry : overlay.children) {
    YamlNode* existing = base.Find(entry.key);
    LS_TRY(Merge(existing != nullptr ? *existing : base.children.emplace_back(), entry));
  }
  return absl::OkStatus();
}

// `chain` holds the files that extend this one.
absl::StatusOr<YamlNode> LoadFile(const fs::path& path, const std::string& named_at,
                                  std::vector<fs::path> chain) {
  LS_TRY_ASSIGN(const std::string text, At(named_at, ReadFile(path, kMaxYamlBytes)));
  std::error_code ignored;
  const auto is_this = [&](const fs::path& other) { return fs::equivalent(path, other, ignored); };
  if (std::ranges::any_of(chain, is_this) || chain.size() > kMaxExtends) {
    return Invalid(named_at, ": extending ", path.string(),
                   " makes a loop, or a chain of more than ", kMaxExtends,
                   " files; remove this line");
  }
  LS_TRY_ASSIGN(YamlNode tree, ParseYaml(text, path));
  if (!tree.is(Kind::kMap)) {
    return Invalid(path.string(), ": this is not a job file, which is a YAML map with the keys ",
                   "data, model, loss, optimizer and train");
  }
  if (!GivesValue(tree, "extends")) return tree;

  const YamlNode extends = *tree.Find("extends");
  if (!extends.is(Kind::kScalar)) {
    return Invalid(extends.origin, ": 'extends' must be one file's path");
  }
  LS_TRY_ASSIGN(const std::string parent, At(extends.origin, ExpandPath(extends.text)));
  chain.push_back(path);
  LS_TRY_ASSIGN(YamlNode base, LoadFile(path.parent_path() / parent, extends.origin, chain));
  MarkDeletions(tree);
  LS_TRY(Merge(base, tree));
  base.origin = tree.origin;
  return base;
}

void MarkAsSetting(YamlNode& node) {
  node.is_from_setting = true;
  std::ranges::for_each(node.children, MarkAsSetting);
}

absl::StatusOr<YamlNode> ParseSetting(const std::string& setting) {
  const std::string origin = "--set " + setting;
  const size_t equals = setting.find('=');
  const Strings keys = absl::StrSplit(setting.substr(0, equals), '.');
  if (equals == std::string::npos || std::ranges::count(keys, "") > 0) {
    return Invalid(origin, ": write KEY=VALUE, as in --set train.batch_size=64");
  }
  if (keys.front() == "extends") return Invalid(origin, ": only a file can extend another");
  LS_TRY_ASSIGN(YamlNode node, ParseYaml(setting.substr(equals + 1), origin, /*with_lines=*/false));
  // An unset shell variable should not quietly delete a key.
  if (equals + 1 == setting.size()) {
    return Invalid(origin, ": the value is empty; null deletes a key");
  }
  node.origin = origin;
  MarkDeletions(node);
  for (const std::string& key : std::views::reverse(keys)) {
    node.key = key;
    node = {.kind = Kind::kMap, .origin = origin, .children = {node}};
  }
  MarkAsSetting(node);
  return node;
}

}  // namespace

absl::StatusOr<YamlNode> LoadJobTree(const std::string& path,
                                     std::span<const std::string> settings) {
  YamlNode tree = {.kind = Kind::kMap};
  if (!path.empty()) {
    LS_TRY_ASSIGN(tree, LoadFile(path, "", {}));
  }
  // The settings are merged into one overlay first. A setting that changes a type then keeps the
  // other settings, whatever their order.
  YamlNode overlay = {.kind = Kind::kMap};
  for (const std::string& setting : settings) {
    LS_TRY_ASSIGN(const YamlNode one, ParseSetting(setting));
    // Delete at once, since a later setting may put a new map in this place.
    if (Deletes(one)) LS_TRY(Merge(tree, one));
    LS_TRY(Merge(overlay, one));
  }
  LS_TRY(Merge(tree, overlay));
  std::erase_if(tree.children, [](const YamlNode& entry) { return entry.key == "extends"; });
  return tree;
}

}  // namespace lockstep
