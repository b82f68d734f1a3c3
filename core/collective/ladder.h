// Which communicators can serve a device, in which order a job falls back on them, and connecting
// one.

#ifndef LOCKSTEP_CORE_COLLECTIVE_LADDER_H_
#define LOCKSTEP_CORE_COLLECTIVE_LADDER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/collective/communicator.h"
#include "core/plugin/registry.h"

namespace lockstep {

// The names of those that serve this kind of device, best first: its own, then the host's.
std::vector<std::string> CommunicatorLadder(const Registry& registry, std::string_view device_kind);

// A job's communicators, best first. A job starts on the first *rung* and only ever steps down.
class Ladder {
 public:
  // Gives OK if the communicator works, UNIMPLEMENTED if its hardware is absent, and a bad_link
  // fault if it fails its check. Any other error ends the search.
  using Check = absl::FunctionRef<absl::Status(const std::string& name)>;

  // When a link last failed. Later failures compare as greater.
  struct Failure {
    int64_t rung = -1;  // -1 if none has.
    int64_t step = 0;

    auto operator<=>(const Failure&) const = default;
  };

  // `is_named` says that the user chose the communicator, rather than `auto`.
  Ladder(std::vector<std::string> names, bool is_named)
      : names_(std::move(names)), is_named_(is_named) {}

  int64_t rung() const { return rung_; }
  const std::string& name() const { return names_[rung_]; }
  const Failure& last_failure() const { return last_failure_; }
  // Follows another rank, which may know of more.
  void CatchUp(int64_t rung, Failure last_failure);

  // Steps down to the first communicator that passes `check`, and sets `rejections` to one fault
  // that names those which failed, if any did. If none passes, it gives an error and keeps its
  // rung.
  absl::Status Choose(Check check, absl::Status& rejections);

  // Gives up the present communicator because of `finding`. With none left, the error is that
  // finding, followed by `why` and by advice.
  // Otherwise the result says, for the user, why which communicator takes over.
  absl::StatusOr<std::string> StepDown(const absl::Status& finding, std::string_view why);

  // Notes a wrong result of the present communicator, and steps down if another came shortly
  // before. The result is empty if it stays. `steps` is what the user calls those that `step`
  // counts.
  absl::StatusOr<std::string> NoteFailure(const absl::Status& finding, int64_t step,
                                          std::string_view steps = "steps");

 private:
  absl::Status GiveUp(const absl::Status& finding, std::string_view why) const;

  std::vector<std::string> names_;
  bool is_named_;
  int64_t rung_ = 0;
  Failure last_failure_;
};

// A collective call. A communicator of host memory is staged if the device needs that. One that
// lacks the algorithm chooses for itself.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectCommunicator(
    const Registry& registry, std::string_view name, Rendezvous& rendezvous, Device& device,
    LinkTap* tap = nullptr, const std::string& algorithm = "auto");

struct ConnectOptions {
  std::string algorithm = "auto";
  bool checks_links = true;
  // Gives the tap for the communicator of that name, or null.
  std::function<LinkTap*(const std::string& name)> tap_for;
};

// A collective call. It steps down to the first communicator that passes the link check, and
// connects it. `rejections` is as for Ladder::Choose.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectBest(const Registry& registry, Ladder& ladder,
                                                          Rendezvous& rendezvous, Device& device,
                                                          const ConnectOptions& options,
                                                          absl::Status& rejections);

// For messages: "tcp", or "host (staged through host memory)".
std::string DescribeCommunicator(const Registry& registry, std::string_view name,
                                 const Device& device);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_LADDER_H_
