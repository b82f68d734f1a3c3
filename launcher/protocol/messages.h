// What workers and launchers say to each other. encoding.h turns these into bytes.

#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_MESSAGES_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_MESSAGES_H_

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/base/arithmetic.h"
#include "core/cluster/member.h"
#include "core/collective/ladder.h"
#include "core/data/sampler.h"
#include "core/train/state_files.h"
#include "launcher/profile/rank_profile.h"
#include "launcher/protocol/events.h"

namespace lockstep {

// The group has connected this communicator, and it has passed the link check.
struct Connected {
  std::string communicator;
};

// One row of `lockstep bench`.
struct BenchResult {
  int64_t bytes = 0;
  int64_t count = 0;
  double seconds = 0;
  double skew = 0;
  double algbw = 0;
  double busbw = 0;
  int64_t wrong = 0;
  std::string communicator;
};

// What `lockstep doctor` has found on one directed link.
struct LinkResult {
  enum class Verdict {
    kOk,
    kWrongData,
    kFailed,  // The communicator gave an error, hung or crashed.
    kUnsupported,
    kUntested,
  };

  bool is_bad() const { return verdict == Verdict::kWrongData || verdict == Verdict::kFailed; }

  std::string communicator;
  int from = 0;
  int to = 0;
  std::string from_device;
  std::string to_device;
  // The hosts are empty if no worker lived to name them.
  std::string from_host;
  std::string to_host;
  Verdict verdict = Verdict::kUntested;
  std::string detail;
  double gb_per_second = 0;
};

// How the trial of a communicator came out.
struct TrialVerdict {
  absl::Status flaw;
};

// A record is something that all ranks of a group send alike, so that none is lost with a rank. The
// launcher takes the first copy. Workers send only the events of steps, evaluations, paces,
// faults and fall-backs.
using Record = std::variant<RunEvent, Connected, BenchResult, LinkResult, TrialVerdict>;

// Gives null unless the record is an event of that kind.
template <typename Kind>
const Kind* EventIn(const Record& record) {
  const auto* event = std::get_if<RunEvent>(&record);
  return event != nullptr ? event->As<Kind>() : nullptr;
}

// A notice is something that one worker sends, and then waits for the launcher to deal with.
namespace notice {

// The worker has written a file or folder for the launcher to publish, or has failed to.
struct Written {
  using File = Draft::Kind;

  File file;
  int64_t step = 0;
  std::string draft;  // The temporary name.
  absl::Status error;
};

// The checkpoint of `step` cannot be read.
struct Damaged {
  int64_t step = 0;
  std::string message;
};

// No rank held a state, so the group has gone back to `step`.
struct Loaded {
  int64_t step = 0;
};

// A fault to warn the user of.
struct Finding {
  int64_t step = 0;
  absl::Status fault;
};

struct Note {
  std::string text;  // For the user.
};

struct Profiles {
  std::vector<RankProfile> ranks;
};

// The worker has got a signal that asks it to stop.
struct StopAsked {
  std::string signal;
};

}  // namespace notice

using Notice = std::variant<notice::Written, notice::Damaged, notice::Loaded, notice::Finding,
                            notice::Note, notice::Profiles, notice::StopAsked>;

struct NumberedRecord {
  int64_t generation = 0;
  int64_t index = 0;  // Among the generation's records.
  Record record;
};

// A worker's first message in each group.
struct EnterGroup {
  int64_t generation = 0;
};

// Why a worker is about to die by its own doing.
enum class FatalReason { kError, kFailedCheck, kUncaughtException };

using WorkerMessage =
    std::variant<NumberedRecord, EnterGroup, Notice, ExitReason, FatalReason, SaveRequest>;

// The launcher's answer to EnterGroup or to a notice.
struct LauncherReply {
  // The ranks that may write to this machine's run folder. Empty if the group is unknown.
  std::optional<Range> writers;
  SaveStep save_step = SaveStep::kWrite;  // The answer to a SaveRequest.
};

// What a rank tells the others when a group begins, so that all agree on the repairs.
struct Findings {
  // How often the ranks have gone back to one step. Later tallies compare as greater.
  struct RollBacks {
    int64_t step = -1;
    int64_t count = 0;

    auto operator<=>(const RollBacks&) const = default;
  };

  absl::Status finding;  // The fault that ended this rank's last group, if any did.
  int64_t finding_step = 0;
  int64_t rung = 0;  // An index into the job's communicators.
  Ladder::Failure last_link_fault;
  int64_t last_roll_back = -1;         // The step that the ranks went back to, or -1.
  std::optional<int64_t> agreed_step;  // The step of the snapshot that this rank can roll back to.
  bool unsaved_best = false;
  std::optional<int64_t> progress;  // Greater for a state that is further. Empty without a state.
  bool is_damage = false;           // The finding is that of the rank's own running checksum.
  bool is_incurable = false;        // The job must stop once it has rolled back.
  RollBacks damage_roll_backs;
};

// What one rank of `lockstep bench` has measured at one size, in seconds for each iteration.
struct BenchTimings {
  std::vector<double> waited;  // For the other ranks to arrive.
  std::vector<double> took;
  int64_t wrong = 0;  // The number of elements.
};

// How fast one rank of `lockstep doctor` has received, by sender. It is 0 where there is no path.
struct LinkSpeeds {
  std::vector<double> gb_per_second;
};

// Where a machine would go on from. The job takes that of the machine that has come furthest.
struct StartingPoint {
  bool is_finished = false;
  DataPosition position;
  // These are as in TrainSpec. A size is 0 unless it is fixed already.
  int64_t micro_batch_size = 0;
  int64_t auto_micro_batch_size = 0;
  bool groups_follow_ranks = false;
  std::string record;  // See RecordToOffer.
};

// What a machine that comes late must know of the round that is under way.
struct RoundPlan {
  Strings communicators;  // Those that the trials have left.
};

// Whether a back end can be loaded, for `lockstep --version`.
struct ProbeResult {
  bool is_available = false;
  std::string detail;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_MESSAGES_H_
