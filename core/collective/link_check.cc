#include "core/collective/link_check.h"

#include <algorithm>
#include <cstdlib>
#include <set>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/notification.h"
#include "core/base/fault.h"
#include "core/base/pausable_timer.h"
#include "core/collective/error_text.h"
#include "core/collective/link_pattern.h"
#include "core/device/region.h"

namespace lockstep {
namespace {

constexpr size_t kSmallWords = 3;
constexpr size_t kSharedBytes = 1 << 20;  // Taken from the communicator, which may never free it.
constexpr size_t kBucketBytes = 4 << 20;

// One rank's side of the check.
class Prober {
 public:
  Prober(Communicator& communicator, Device& device)
      : communicator_(communicator),
        device_(device),
        self_(communicator.rank()),
        size_(communicator.size()) {}

  absl::Status Run() {
    LS_TRY_ASSIGN(stream_, device_.NewStream("link check"));
    LS_TRY_ASSIGN(const Buffer shared, communicator_.Allocate(kSharedBytes));
    LS_TRY_ASSIGN(const Buffer plain, device_.Allocate(kBucketBytes));
    LS_TRY_ASSIGN(target_, device_.Allocate(kBucketBytes));
    for (const Buffer& source :
         {shared.Slice(0, kSmallWords * size_ * sizeof(uint32_t)), shared, plain}) {
      LS_TRY(SendToEachPeer(source));
    }
    for (const size_t words : {kSmallWords, kSharedBytes / sizeof(uint32_t) / size_})
      LS_TRY(RunCollectives(shared, words));
    return absl::OkStatus();
  }

  // What came wrong from each rank.
  const BadArrivals& findings() const { return findings_; }

 private:
  template <typename Value>
  absl::Status Write(const Buffer& buffer, size_t words, Value value) {
    host_.resize(words);
    for (size_t i = 0; i < words; ++i) host_[i] = value(i);
    LS_TRY(stream_->Copy(buffer.data(), host_.data(), words * sizeof(uint32_t)));
    return stream_->Synchronize();
  }

  absl::Status Read(const Buffer& buffer, size_t words) {
    host_.resize(words);
    LS_TRY(stream_->Copy(host_.data(), buffer.data(), words * sizeof(uint32_t)));
    return stream_->Synchronize();
  }

  // The target holds `words` from each rank, which sent them to `to`.
  absl::Status CheckEachRanksPart(size_t words, int to) {
    LS_TRY(Read(target_, words * size_));
    for (int from = 0; from < size_; ++from) {
      const std::string what =
          DescribeArrival(std::span(host_).subspan(from * words, words),
                          [&](size_t i) { return LinkPattern(round_, from, to, i); });
      if (!what.empty()) findings_.emplace(from, what);
    }
    return absl::OkStatus();
  }

  absl::Status SendToEachPeer(const Buffer& source) {
    ++round_;
    const size_t words = source.size() / sizeof(uint32_t) / size_;
    for (int to = 0; to < size_; ++to) {
      const Buffer part = source.Slice(to * words * sizeof(uint32_t), words * sizeof(uint32_t));
      LS_TRY(Write(part, words, [&](size_t i) { return LinkPattern(round_, self_, to, i); }));
    }
    LS_TRY(Write(target_, words * size_, [](size_t) { return kLinkSentinel; }));
    const std::vector<size_t> bytes(size_, words * sizeof(uint32_t));
    LS_TRY(communicator_.AllToAll(source.data(), bytes, target_.data(), bytes));
    return CheckEachRanksPart(words, self_);
  }

  // The check goes on after a wrong answer, since the peers expect every call.
  absl::Status RunCollectives(const Buffer& buffer, size_t words) {
    const auto own = [&](size_t i) { return LinkPattern(round_, self_, 0, i); };
    ++round_;
    LS_TRY(Write(buffer, words, own));
    LS_TRY(Write(target_, words * size_, [](size_t) { return kLinkSentinel; }));
    LS_TRY(communicator_.AllGather(buffer.data(), target_.data(), words * sizeof(uint32_t)));
    LS_TRY(CheckEachRanksPart(words, 0));

    ++round_;
    LS_TRY(Write(buffer, words, own));
    LS_TRY(communicator_.Broadcast(buffer.data(), words * sizeof(uint32_t), 0));
    LS_TRY(Read(buffer, words));
    NoteAnswer("broadcast",
               DescribeArrival(host_, [&](size_t i) { return LinkPattern(round_, 0, 0, i); }));

    ++round_;
    LS_TRY(Write(buffer, words, own));
    LS_TRY(communicator_.AllReduce(buffer.data(), static_cast<int64_t>(words), DType::kI32));
    LS_TRY(Read(buffer, words));
    NoteAnswer("all_reduce", DescribeArrival(host_, [&](size_t i) {
                 uint32_t sum = 0;
                 for (int from = 0; from < size_; ++from) sum += LinkPattern(round_, from, 0, i);
                 return sum;
               }));
    return absl::OkStatus();
  }

  void NoteAnswer(std::string_view collective, const std::string& what) {
    if (what.empty()) return;
    findings_.emplace(size_,
                      absl::StrCat("the result of ", collective, " on rank ", self_, " ", what));
  }

  Communicator& communicator_;
  Device& device_;
  const int self_;
  const int size_;
  std::unique_ptr<Stream> stream_;
  Buffer target_;
  std::vector<uint32_t> host_;
  int round_ = 0;
  BadArrivals findings_;  // By sender. The key `size_` means that the sender is unknown.
};

struct Findings {
  absl::Status error;
  BadArrivals arrivals;
};

Findings Probe(const absl::StatusOr<std::unique_ptr<Communicator>>& communicator, int size,
               Device& device, absl::Duration timeout) {
  absl::Status error = communicator.status();
  BadArrivals arrivals;
  if (error.ok() && size > 1) {
    Prober prober(**communicator, device);
    absl::Notification done;
    const std::jthread timer([&] {
      const auto wait = [&](absl::Duration time) {
        return done.WaitForNotificationWithTimeout(time);
      };
      if (WaitPausably(timeout, wait)) return;
      (*communicator)
          ->Abort(absl::DeadlineExceededError("its collectives hung for " +
                                              absl::FormatDuration(timeout)));
    });
    error = prober.Run();
    done.Notify();
    if (!error.ok()) (*communicator)->Abort(error);
    arrivals = prober.findings();
  }
  if (const auto unexplained = arrivals.extract(size))
    error.Update(absl::DataLossError(unexplained.mapped()));
  // A communicator's own checksums stop it at the first wrong bytes, and name their link.
  if (const std::vector<int> pair = FaultRanksOf(error);
      pair.size() == 2 && FaultKindOf(error) == fault::kBadLink) {
    arrivals[pair.front()] = "did not match its checksum";
  }
  return {error, arrivals};
}

// Each rank sends these lines: its device's label, what came from each rank, and its error.
absl::StatusOr<LinkVerdict> ShareFindings(const Findings& own, Rendezvous& rendezvous,
                                          const Device& device) {
  const int size = rendezvous.size();
  std::vector<std::string> arrivals(size);
  for (const auto& [from, what] : own.arrivals) arrivals.at(from) = what;
  const std::string report = absl::StrCat(
      device.info().Label(), "\n", absl::StrJoin(arrivals, "\n"), "\n", ErrorAsText(own.error));
  LS_TRY_ASSIGN(const auto reports, rendezvous.Exchange("link check", report, kSetupTimeout));
  LinkVerdict verdict;
  for (int to = 0; to < size; ++to) {
    const std::vector<std::string> lines =
        absl::StrSplit(reports[to], absl::MaxSplits('\n', size + 1));
    verdict.devices.push_back(lines.at(0));
    for (int from = 0; from < size; ++from) {
      if (!lines.at(1 + from).empty()) verdict.bad_links.push_back({from, to, lines[1 + from]});
    }
    // One rank's error makes its peers lose their connections, which is only the symptom.
    const absl::Status error = ErrorFromText(lines.at(1 + size));
    verdict.is_complete &= error.ok() || (absl::IsDataLoss(error) && FaultKindOf(error).empty());
    if (!error.ok() && (verdict.trouble.ok() || absl::IsUnavailable(verdict.trouble)))
      verdict.trouble = error;
  }
  return verdict;
}

}  // namespace

absl::Status LinkVerdict::ToStatus() const {
  if (bad_links.empty())
    return FaultKindOf(trouble).empty() ? AsFault(fault::kBadLink, trouble) : trouble;
  constexpr size_t kMostNamed = 12;
  const auto name = [&](int rank) { return absl::StrCat("rank ", rank, " (", devices[rank], ")"); };
  std::vector<std::string> parts;
  std::set<int> ranks;
  for (const auto& [from, to, what] : bad_links) {
    ranks.insert({from, to});
    if (parts.size() < kMostNamed)
      parts.push_back(absl::StrCat("from ", name(from), " to ", name(to), " ", what));
  }
  if (bad_links.size() > kMostNamed)
    parts.push_back(absl::StrCat("and so did ", bad_links.size() - kMostNamed, " more links"));
  return AsFault(fault::kBadLink, absl::DataLossError("data sent " + absl::StrJoin(parts, ", ")),
                 std::vector(ranks.begin(), ranks.end()));
}

absl::Duration LinkTimeout() {
  const char* text = std::getenv("LOCKSTEP_LINK_TIMEOUT");
  double seconds = 0;
  const bool is_set = text != nullptr && absl::SimpleAtod(text, &seconds) && seconds > 0;
  return absl::Seconds(is_set ? seconds : 60);
}

absl::StatusOr<LinkVerdict> CheckLinks(
    const absl::StatusOr<std::unique_ptr<Communicator>>& communicator, Rendezvous& rendezvous,
    Device& device, absl::Duration timeout) {
  const Findings own = Probe(communicator, rendezvous.size(), device, timeout);
  if (IsOutOfDeviceMemory(own.error) || (!own.error.ok() && device.IsLost())) return own.error;
  // The rank at the other end may still wait for a connection, and would not reach the barrier.
  if (FaultKindOf(own.error) == fault::kCutLink) return own.error;
  return ShareFindings(own, rendezvous, device);
}

absl::StatusOr<LinkVerdict> CheckPaths(const CommunicatorDef& def, Rendezvous& rendezvous,
                                       Device& device) {
  LS_TRY_ASSIGN(const BadArrivals arrivals,
                def.check_paths ? def.check_paths(rendezvous, device) : BadArrivals());
  LS_TRY_ASSIGN(LinkVerdict verdict, ShareFindings({.arrivals = arrivals}, rendezvous, device));
  verdict.is_complete = verdict.bad_links.empty();
  return verdict;
}

}  // namespace lockstep
