#include "launcher/report/history.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/state/folder_lock.h"
#include "launcher/job_file/yaml_tree.h"
#include "launcher/run/names.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Kind = YamlNode::Kind;

// Drops the items from `step` on, and gives their number.
template <typename Item>
int64_t DropFrom(int64_t step, std::vector<Item>& items) {
  const auto first = std::ranges::lower_bound(items, step, {}, &Item::step);
  const int64_t count = items.end() - first;
  items.erase(first, items.end());
  return count;
}

class Replay {
 public:
  explicit Replay(History& history) : history_(history) {}

  void Add(const RunEvent& event) {
    const auto* end = event.As<RunEvent::End>();
    history_.status = end != nullptr ? end->status : "unfinished";
    if (const auto* step = event.As<RunEvent::Step>()) AddStep(step->report, step->seconds);
    if (const auto* eval = event.As<EvalReport>()) AddLatest(*eval, history_.evals);
    if (const auto* pace = event.As<PaceReport>()) AddLatest(*pace, history_.paces);
    if (const auto* fault = event.As<RunEvent::Fault>())
      history_.incidents.push_back({.step = fault->step, .time = event.time, .fault = *fault});
    if (const auto* group = event.As<RunEvent::Group>()) {
      const int64_t next_step = history_.steps.empty() ? 1 : history_.steps.back().step + 1;
      history_.incidents.push_back({.step = next_step, .time = event.time, .group = *group});
    }
  }

 private:
  template <typename Item>
  static void AddLatest(const Item& item, std::vector<Item>& items) {
    DropFrom(item.step, items);
    items.push_back(item);
  }

  void AddStep(const StepReport& report, double seconds) {
    history_.steps_undone += DropFrom(report.step, history_.steps);
    DropFrom(report.step, history_.evals);
    DropFrom(report.step, history_.paces);
    history_.steps.push_back({report.step, report.loss, report.lr, report.grad_norm,
                              static_cast<double>(report.samples), seconds});
    for (; placed_ < history_.incidents.size(); ++placed_) {
      History::Incident& incident = history_.incidents[placed_];
      if (incident.group) incident.step = report.step;
    }
  }

  History& history_;
  size_t placed_ = 0;  // How many of the incidents a step has followed.
};

absl::Status ReadMetrics(const fs::path& path, History& history) {
  // The file is not mapped, since a run that resumes may cut the file short.
  std::ifstream file(path);
  if (!file) return SystemError("cannot open ", path.string());
  Replay replay(history);
  int64_t number = 0;
  int64_t first_damaged = 0;
  int64_t damaged = 0;
  // A last line without its end is still being written, or never will be.
  for (std::string line; std::getline(file, line) && !file.eof();) {
    ++number;
    const std::optional<RunEvent> event = ParseEvent(line);
    const auto* step = event ? event->As<RunEvent::Step>() : nullptr;
    // A step without its number would undo the whole run.
    if (event && (step == nullptr || step->report.step > 0)) {
      replay.Add(*event);
    } else if (!line.empty() && ++damaged == 1) {
      first_damaged = number;
    }
  }
  if (file.bad()) return SystemError("cannot read ", path.string());
  if (damaged > 0) {
    history.warnings.push_back(absl::StrCat(path.string(), ":", first_damaged,
                                            ": this is not an event; ", Plural(damaged, "line"),
                                            " left out"));
  }
  return absl::OkStatus();
}

void AddSettings(const std::string& key, const YamlNode& node, History& history) {
  const auto is_scalar = [](const YamlNode& child) { return child.is(Kind::kScalar); };
  if (node.is(Kind::kScalar)) {
    history.job.emplace_back(key, node.text);
  } else if (node.is(Kind::kList) && std::ranges::all_of(node.children, is_scalar)) {
    const auto text = [](std::string* out, const YamlNode& item) { *out += item.text; };
    history.job.emplace_back(key, "[" + absl::StrJoin(node.children, ", ", text) + "]");
  } else {
    for (size_t i = 0; i < node.children.size(); ++i) {
      const std::string name = node.is(Kind::kMap) ? node.children[i].key : absl::StrCat(i);
      AddSettings(absl::StrCat(key, key.empty() ? "" : ".", name), node.children[i], history);
    }
  }
}

absl::Status ReadJob(const fs::path& path, History& history) {
  LS_TRY_ASSIGN(const std::string text, ReadFile(path, kMaxYamlBytes));
  LS_TRY_ASSIGN(const YamlNode job, ParseYaml(text, path));
  AddSettings("", job, history);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<History> History::Read(const fs::path& folder) {
  const fs::path metrics = folder / run_file::kMetrics;
  std::error_code error;
  if (!fs::is_regular_file(metrics, error) && error != std::errc::permission_denied) {
    return Invalid(folder.string(), " holds no run; name a folder that has a ", run_file::kMetrics);
  }
  // This comes first, so that a job which ends meanwhile is not taken for killed.
  const bool is_running = FolderLock::IsHeld(folder).value_or(false);
  History history = {.status = "unfinished"};
  LS_TRY(ReadMetrics(metrics, history));
  if (is_running) history.status = "running";
  if (const absl::Status read = ReadJob(folder / run_file::kJob, history); !read.ok())
    history.warnings.push_back(absl::StrCat(read.message(), "; the job's settings are left out"));
  return history;
}

}  // namespace lockstep
