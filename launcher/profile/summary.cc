#include "launcher/profile/summary.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "launcher/system/table.h"

namespace lockstep {
namespace {

using Kind = Timeline::Kind;

constexpr size_t kMostRanksShown = 16;

// OpTime and Split hold means per step, with times in milliseconds.
struct OpTime {
  double time = 0;
  double calls = 0;
  double flops = 0;
};

struct Split {
  double step = 0;
  OpTime ops;
  double communication = 0;
  double waiting = 0;
  double data = 0;

  // A GPU's collectives overlap its ops, so the parts can exceed the whole.
  double other() const { return std::max(0.0, step - ops.time - communication - waiting - data); }
};

// Adds a rank's mean step, multiplied by `weight`, to `split` and `ops`.
void Tally(const Profile& profile, const RankProfile& rank, double weight, Split& split,
           std::map<std::string, OpTime>& ops) {
  weight /= static_cast<double>(profile.steps);
  const auto time = [&](int64_t start, int64_t end) {
    return weight * static_cast<double>(end - start) / 1e6;
  };
  size_t collectives = 0;
  for (const Timeline::Span& span : rank.recording.spans) {
    const Timeline::Label& label = rank.LabelOf(span);
    if (label.kind == Kind::kStep) split.step += time(span.start, span.end);
    if (label.kind == Kind::kData) split.data += time(span.start, span.end);
    if (label.kind == Kind::kCollective) {
      const int64_t together = std::min(profile.arrivals[collectives++], span.end);
      split.waiting += time(span.start, together);
      split.communication += time(together, span.end);
    }
    if (label.kind != Kind::kOp) continue;
    for (OpTime* op : {&split.ops, &ops[label.name]}) {
      op->time += time(span.start, span.end);
      op->calls += weight;
      op->flops += weight * label.flops;
    }
  }
}

std::string Milliseconds(double time) { return absl::StrFormat("%.3f", time); }

std::string Speed(double flops, double time) {
  return flops > 0 && time > 0 ? absl::StrFormat("%.1f", flops / time / 1e6) : "";
}

void PrintParts(std::ostream& out, const Split& mean, const std::map<std::string, OpTime>& ops) {
  std::vector<Strings> rows = {{"", "ms a step", "share", "calls", "GFLOP/s"}};
  const auto add = [&](const std::string& name, const OpTime& part) {
    rows.push_back(
        {name, Milliseconds(part.time), absl::StrFormat("%.1f%%", 100 * part.time / mean.step),
         part.calls > 0 ? absl::StrFormat("%.4g", part.calls) : "", Speed(part.flops, part.time)});
  };
  add("step", {mean.step, 0, mean.ops.flops});
  add("communication", {mean.communication});
  add("waiting", {mean.waiting});
  add("data", {mean.data});
  add("other", {mean.other()});
  add("ops", mean.ops);
  std::vector<std::pair<std::string, OpTime>> sorted(ops.begin(), ops.end());
  std::ranges::sort(sorted, std::greater(), [](const auto& op) { return op.second.time; });
  for (const auto& [name, op] : sorted) add("  " + name, op);
  PrintTable(out, rows, 1);
}

// If there are many ranks, prints only those that wait least, since they hold the others up.
void PrintRanks(std::ostream& out, const Profile& profile) {
  std::vector<std::pair<size_t, Split>> splits;
  for (size_t r = 0; r < profile.ranks.size(); ++r) {
    std::map<std::string, OpTime> unused;
    Tally(profile, profile.ranks[r], 1, splits.emplace_back(r, Split()).second, unused);
  }
  if (splits.size() > kMostRanksShown) {
    std::ranges::sort(splits, {}, [](const auto& rank) { return rank.second.waiting; });
    splits.resize(kMostRanksShown);
    out << "The " << kMostRanksShown << " ranks that wait least:\n";
  }
  std::vector<Strings> rows = {
      {"rank", "host", "ops", "communication", "waiting", "data", "other", "GFLOP/s"}};
  for (const auto& [r, split] : splits) {
    rows.push_back({absl::StrCat(r), profile.ranks[r].host, Milliseconds(split.ops.time),
                    Milliseconds(split.communication), Milliseconds(split.waiting),
                    Milliseconds(split.data), Milliseconds(split.other()),
                    Speed(split.ops.flops, split.step)});
  }
  PrintTable(out, rows, 2);
}

}  // namespace

void PrintProfile(std::ostream& out, const Profile& profile) {
  const int64_t ranks = std::ssize(profile.ranks);
  Split mean;
  std::map<std::string, OpTime> ops;
  for (const RankProfile& rank : profile.ranks) {
    Tally(profile, rank, 1.0 / static_cast<double>(ranks), mean, ops);
  }
  const int64_t first = profile.ranks.front().first_step;
  out << "Profile of steps " << first << " to " << first + profile.steps - 1 << ", as the mean of "
      << Plural(ranks, "rank") << "\n";
  PrintParts(out, mean, ops);
  if (ranks == 1) return;
  out << "\n";
  PrintRanks(out, profile);
}

}  // namespace lockstep
