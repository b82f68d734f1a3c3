// Checks and times every link of every communicator. Each directed link gives one record.

#include <algorithm>
#include <chrono>

#include "launcher/protocol/encoding.h"
#include "launcher/system/process.h"
#include "launcher/worker/link_trial.h"
#include "launcher/worker/task.h"

namespace lockstep {
namespace {

constexpr size_t kTimedBytes = 8 << 20;
constexpr int kTimedTransfers = 4;  // The first only warms up.

// Only one link is busy at a time.
absl::StatusOr<LinkSpeeds> TimeLinks(Communicator& communicator) {
  const int self = communicator.rank();
  const int ranks = communicator.size();
  LS_TRY_ASSIGN(const Buffer buffer, communicator.Allocate(2 * kTimedBytes));
  LinkSpeeds speeds;
  for (int from = 0; from < ranks; ++from) {
    double best = 0;
    for (int to = 0; to < ranks; ++to) {
      std::vector<size_t> sent(ranks);
      std::vector<size_t> received(ranks);
      if (self == from) sent[to] = kTimedBytes;
      if (self == to) received[from] = kTimedBytes;
      for (int transfer = 0; transfer < kTimedTransfers && from != to; ++transfer) {
        const auto start = std::chrono::steady_clock::now();
        LS_TRY(communicator.AllToAll(buffer.data(), sent, buffer.data() + kTimedBytes, received));
        const std::chrono::duration<double, std::nano> took =
            std::chrono::steady_clock::now() - start;
        if (self == to && transfer > 0 && communicator.HasPathFrom(from))
          best = std::max(best, kTimedBytes / took.count());
      }
    }
    speeds.gb_per_second.push_back(best);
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
    LinkSpeeds own_speeds;
    if (verdict.is_complete) {
      LS_TRY_ASSIGN(own_speeds, TimeLinks(*found.communicator));
    }
    LS_TRY_ASSIGN(const Strings encoded,
                  rendezvous.Exchange("speeds", EncodeMessage(own_speeds), kSetupTimeout));
    std::vector<LinkSpeeds> speeds(rendezvous.size());
    for (int to = 0; to < rendezvous.size(); ++to) {
      LS_TRY_ASSIGN(speeds[to], DecodeMessage<LinkSpeeds>(encoded[to]));
    }
    for (int from = 0; from < rendezvous.size(); ++from) {
      for (int to = 0; to < rendezvous.size(); ++to) {
        if (from == to && FindBad(verdict, from, to) == nullptr) continue;
        const double speed = verdict.is_complete ? speeds[to].gb_per_second.at(from) : 0;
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

  LinkResult Describe(const std::string& name, const LinkVerdict& verdict, int from, int to,
                      double speed) const {
    using enum LinkResult::Verdict;
    LinkResult link = {name,         from,      to, verdict.devices[from], verdict.devices[to],
                       hosts_[from], hosts_[to]};
    if (const BadLink* bad = FindBad(verdict, from, to)) {
      link.verdict = kWrongData;
      link.detail = "data " + bad->what;
    } else if (verdict.bad_links.empty() && !verdict.trouble.ok()) {
      link.verdict = absl::IsUnimplemented(verdict.trouble) ? kUnsupported : kFailed;
      link.detail = verdict.trouble.message();
    } else if (!verdict.is_complete) {
      link.verdict = kUntested;
      link.detail = "another link's fault ended the check";
    } else {
      link.verdict = speed == 0 ? kUnsupported : kOk;
      link.gb_per_second = speed;
    }
    return link;
  }

  const WorkerParts parts_;
  Strings hosts_;  // By rank.
};

}  // namespace

TaskOrError CreateDoctorTask(const WorkerParts& parts) {
  return std::make_unique<DoctorTask>(parts);
}

}  // namespace lockstep
