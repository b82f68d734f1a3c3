#include "launcher/job_file/yaml_tree.h"

#include <yaml-cpp/emitter.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

using Kind = YamlNode::Kind;

constexpr int64_t kMaxNodes = 200'000;
constexpr size_t kMaxDepth = 64;
constexpr std::string_view kMergeKey = "<<";

// Returns the tree's depth, and adds its nodes to `count`. A long scalar counts as many nodes.
size_t Measure(const YamlNode& node, int64_t& count) {
  count += 1 + static_cast<int64_t>((node.text.size() + node.key.size()) / 256);
  size_t depth = 0;
  for (const YamlNode& child : node.children) depth = std::max(depth, Measure(child, count));
  return depth + 1;
}

// This is thrown to stop yaml-cpp's parser, as an event handler cannot return an error.
struct Refusal {
  absl::Status status;
};

class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(const std::string& source, bool with_lines)
      : source_(source), with_lines_(with_lines) {}

  YamlNode TakeRoot() { return std::move(root_); }

  std::string Origin(const YAML::Mark& mark) const {
    return with_lines_ ? absl::StrCat(source_, ":", mark.line + 1) : source_;
  }

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    Attach(NewNode(Kind::kNull, mark, ""), anchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    YamlNode node = NewNode(Kind::kScalar, mark, tag);
    node.text = value;
    node.quoted = tag == "!";
    Attach(std::move(node), anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor)) Refuse(Origin(mark), "this alias is inside what it names");
    CheckSize(Origin(mark), anchors_[anchor]);
    Attach(anchors_[anchor], YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open_.push_back({NewNode(Kind::kList, mark, tag), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open_.push_back({NewNode(Kind::kMap, mark, tag), anchor});
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapEnd() override { Close(); }

 private:
  struct OpenNode {
    YamlNode node;
    YAML::anchor_t anchor;
    std::optional<YamlNode> key;              // The key of the entry whose value comes next.
    std::map<std::string, std::string> seen;  // Each key's origin.
    YamlNode merged;                          // The value of the merge key.
  };

  [[noreturn]] static void Refuse(const std::string& origin, const std::string& problem) {
    throw Refusal{Invalid(origin, ": ", problem)};  // NOLINT(bugprone-std-exception-baseclass)
  }

  void CheckSize(const std::string& origin, const YamlNode& addition) {
    if (open_.size() + Measure(addition, nodes_) > kMaxDepth) {
      Refuse(origin,
             absl::StrCat("the file nests deeper than the limit of ", kMaxDepth, " levels"));
    }
    if (nodes_ > kMaxNodes) {
      Refuse(origin, "with its aliases expanded the file has more than the limit of " +
                         Plural(kMaxNodes, "value"));
    }
  }

  YamlNode NewNode(Kind kind, const YAML::Mark& mark, const std::string& tag) {
    YamlNode node = {.kind = kind, .origin = Origin(mark)};
    if (tag.size() > 1 && !tag.starts_with("tag:yaml.org,2002:")) {
      Refuse(node.origin, "the tag " + tag + " has no meaning here; remove it");
    }
    CheckSize(node.origin, node);
    return node;
  }

  void Close() {
    OpenNode done = std::move(open_.back());
    open_.pop_back();
    if (done.merged.is(Kind::kList)) {
      for (const YamlNode& map : done.merged.children) Merge(map, done);
    } else if (!done.merged.is(Kind::kNull)) {
      Merge(done.merged, done);
    }
    Attach(std::move(done.node), done.anchor);
  }

  // A map's own keys win over merged ones, and earlier merged ones over later.
  static void Merge(const YamlNode& map, OpenNode& into) {
    if (!map.is(Kind::kMap)) {
      Refuse(map.origin, "'<<' needs a map or a list of maps, as in <<: *name");
    }
    for (const YamlNode& entry : map.children) {
      if (into.seen.emplace(entry.key, entry.origin).second) into.node.children.push_back(entry);
    }
  }

  void Attach(YamlNode node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = node;
    if (open_.empty()) {
      if (node.is(Kind::kNull)) return;
      if (!root_.is(Kind::kNull)) Refuse(node.origin, "a second document starts; keep only one");
      root_ = std::move(node);
    } else if (open_.back().node.is(Kind::kList)) {
      open_.back().node.children.push_back(std::move(node));
    } else {
      AttachToMap(open_.back(), std::move(node));
    }
  }

  static void AttachToMap(OpenNode& map, YamlNode node) {
    if (!map.key) {
      if (!node.is(Kind::kScalar)) Refuse(node.origin, "a key must be a plain name");
      if (const auto [first, is_new] = map.seen.emplace(node.text, node.origin); !is_new) {
        Refuse(node.origin, absl::StrCat("the key '", node.text, "' is repeated; it is first at ",
                                         first->second, "; keep one"));
      }
      map.key = std::move(node);
      return;
    }
    node.key = map.key->text;
    node.origin = map.key->origin;
    map.key.reset();
    (node.key == kMergeKey ? map.merged : map.node.children.emplace_back()) = std::move(node);
  }

  const std::string& source_;
  bool with_lines_;
  YamlNode root_;
  std::vector<OpenNode> open_;
  std::map<YAML::anchor_t, YamlNode> anchors_;
  int64_t nodes_ = 0;
};

// Looks for tabs and no-break spaces, which yaml-cpp's own messages do not explain.
absl::Status CheckWhiteSpace(const std::string& text, const std::string& source) {
  int number = 0;
  for (std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = line.substr(0, line.find('#'));
    const size_t content = line.find_first_not_of(" \t\r");
    if (content == std::string_view::npos) continue;
    if (absl::StrContains(line.substr(0, content), '\t')) {
      return Invalid(source, ":", number, ": the line is indented with a tab; use spaces");
    }
    if (absl::StrContains(line, "\u00a0")) {
      return Invalid(source, ":", number, ": the line has a no-break space; use ordinary ones");
    }
  }
  return absl::OkStatus();
}

bool HoldsMap(const YamlNode& node) {
  return std::ranges::any_of(
      node.children, [](const YamlNode& child) { return child.is(Kind::kMap) || HoldsMap(child); });
}

void Emit(const YamlNode& node, YAML::Emitter& out) {
  if (node.is(Kind::kScalar)) {
    out << (node.quoted ? YAML::DoubleQuoted : YAML::Auto) << node.text;
    return;
  }
  const bool is_map = node.is(Kind::kMap);
  out << (HoldsMap(node) ? YAML::Block : YAML::Flow) << (is_map ? YAML::BeginMap : YAML::BeginSeq);
  for (const YamlNode& child : node.children) {
    if (child.is(Kind::kNull)) continue;
    if (is_map) out << YAML::Key << child.key << YAML::Value;
    Emit(child, out);
  }
  out << (is_map ? YAML::EndMap : YAML::EndSeq);
}

}  // namespace

const YamlNode* YamlNode::Find(std::string_view name) const {
  const auto found = std::ranges::find(children, name, &YamlNode::key);
  return is(Kind::kMap) && found != children.end() ? &*found : nullptr;
}

YamlNode* YamlNode::Find(std::string_view name) {
  return const_cast<YamlNode*>(std::as_const(*this).Find(name));
}

YamlNode& YamlNode::Put(YamlNode entry) {
  YamlNode* place = Find(entry.key);
  return (place != nullptr ? *place : children.emplace_back()) = std::move(entry);
}

absl::StatusOr<YamlNode> ParseYaml(const std::string& text, const std::string& source,
                                   bool with_lines) {
  TreeBuilder builder(source, with_lines);
  absl::Status status;
  try {
    // The parser knows LF and CRLF, but not CR alone.
    std::istringstream stream(
        absl::StrContains(text, '\n') ? text : absl::StrReplaceAll(text, {{"\r", "\n"}}));
    YAML::Parser parser(stream);
    // The loop is bounded, because after some stray characters the parser finds empty documents
    // without end.
    constexpr int kMaxDocuments = 8;
    for (int count = 0; parser.HandleNextDocument(builder); ++count) {
      if (count == kMaxDocuments) return Invalid(source, ": not valid YAML: stray ',' or '---'");
    }
    return builder.TakeRoot();
  } catch (const Refusal& refusal) {
    status = refusal.status;
  } catch (const YAML::Exception& error) {
    const bool is_alias =
        absl::StrContains(error.msg, "anchor") || absl::StrContains(error.msg, "alias");
    status = Invalid(
        builder.Origin(error.mark), ": not valid YAML: ", error.msg,
        is_alias ? "; a pattern that starts with * needs quotes"
                 : "; check the indentation, brackets and quotes on this line and the one before");
  }
  LS_TRY(CheckWhiteSpace(text, source));
  return status;
}

std::string FormatYaml(const YamlNode& node) {
  YAML::Emitter out;
  Emit(node, out);
  return absl::StrCat(out.c_str(), "\n");
}

}  // namespace lockstep
