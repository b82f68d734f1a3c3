// Checks and times every link of every communicator. Each directed link gives one JSON record.

#include <algorithm>
#include <chrono>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "launcher/system/process.h"
#include "launcher/worker/link_trial.h"
#include "launcher/worker/task.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

constexpr size_t kTimedBytes = 8 << 20;
constexpr int kTimedRounds = 4;  // The first only warms up.

// Gives GB/s into this rank, by sender, with one link busy at a time. 0 where there is no path.
absl::StatusOr<std::string> TimeLinks(Communicator& communicator) {
  const int self = communicator.rank();
  const int ranks = communicator.size();
  LS_TRY_ASSIGN(const Buffer buffer, communicator.Allocate(2 * kTimedBytes));
  std::string speeds;
  for (int from = 0; from < ranks; ++from) {
    double best = 0;
    for (int to = 0; to < ranks; ++to) {
      std::vector<size_t> sent(ranks);
      std::vector<size_t> received(ranks);
      if (self == from) sent[to] = kTimedBytes;
      if (self == to) received[from] = kTimedBytes;
      for (int round = 0; round < kTimedRounds && from != to; ++round) {
        const auto start = std::chrono::steady_clock::now();
        LS_TRY(communicator.AllToAll(buffer.data(), sent, buffer.data() + kTimedBytes, received));
        const std::chrono::duration<double, std::nano> took =
            std::chrono::steady_clock::now() - start;
        if (self == to && round > 0 && communicator.HasPathFrom(from))
          best = std::max(best, kTimedBytes / took.count());
      }
    }
    absl::StrAppend(&speeds, best, " ");
  }
  return speeds;
}

class DoctorTask : public WorkerTask {
 public:
  explicit DoctorTask(const WorkerParts& parts) : parts_(parts) {}

  absl::StatusOr<Next> RunIn(const Group& group, Range) override {
    if (group.assignment.must_stop) return Next::kStop;
    parts_.activity.Enter(Activity::Phase::kStep);
    LS_TRY_ASSIGN(hosts_, group.rendezvous->Exchange("hosts", HostName(), kSetupTimeout));
    for (const std::string& name : parts_.file.communicators)
      LS_TRY(Examine(name, *group.rendezvous));
    return Next::kFinish;
  }

 private:
  absl::Status Examine(const std::string& name, Rendezvous& rendezvous) {
    LS_TRY_ASSIGN(const LinkTrial found, RunLinkTrial(parts_, name, rendezvous));
    const LinkVerdict& verdict = found.verdict;
    std::string own_speeds;
    if (verdict.is_complete) {
      LS_TRY_ASSIGN(own_speeds, TimeLinks(*found.communicator));
    }
    LS_TRY_ASSIGN(const auto speeds, rendezvous.Exchange("speeds", own_speeds, kSetupTimeout));
    for (int from = 0; from < rendezvous.size(); ++from) {
      for (int to = 0; to < rendezvous.size(); ++to) {
        if (from == to && FindBad(verdict, from, to) == nullptr) continue;
        const Strings into = absl::StrSplit(speeds[to], ' ');
        double speed = 0;
        if (verdict.is_complete) CHECK(absl::SimpleAtod(into.at(from), &speed));
        parts_.launcher.AddRecord(Describe(name, verdict, from, to, speed));
      }
    }
    return absl::OkStatus();
  }

  static const BadLink* FindBad(const LinkVerdict& verdict, int from, int to) {
    for (const BadLink& link : verdict.bad_links) {
      if (link.from == from && link.to == to) return &link;
    }
    return nullptr;
  }

  std::string Describe(const std::string& name, const LinkVerdict& verdict, int from, int to,
                       double speed) const {
    nlohmann::ordered_json link = {{"communicator", name},
                                   {"from", from},
                                   {"to", to},
                                   {"from_device", verdict.devices[from]},
                                   {"to_device", verdict.devices[to]},
                                   {"from_host", hosts_[from]},
                                   {"to_host", hosts_[to]}};
    if (const BadLink* bad = FindBad(verdict, from, to)) {
      link.update({{"verdict", "bad"}, {"detail", "data " + bad->what}});
    } else if (verdict.bad_links.empty() && !verdict.trouble.ok()) {
      link.update({{"verdict", absl::IsUnimplemented(verdict.trouble) ? "unsupported" : "bad"},
                   {"detail", verdict.trouble.message()}});
    } else if (!verdict.is_complete) {
      link.update({{"verdict", "untested"}, {"detail", "another link's fault ended the check"}});
    } else if (speed == 0) {
      link["verdict"] = "unsupported";
    } else {
      link.update({{"verdict", "ok"}, {"gb_per_second", speed}});
    }
    return link.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
  }

  const WorkerParts parts_;
  Strings hosts_;  // By rank.
};

}  // namespace

TaskOrError CreateDoctorTask(const WorkerParts& parts) {
  return std::make_unique<DoctorTask>(parts);
}

}  // namespace lockstep
