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

  // `is_named` says that the user chose the communicator, rather than `auto`.
  Ladder(std::vector<std::string> names, bool is_named)
      : names_(std::move(names)), is_named_(is_named) {}

  int64_t rung() const { return rung_; }
  const std::string& name() const { return names_[rung_]; }
  // Follows the other ranks, which may have stepped down already.
  void MoveTo(int64_t rung) { rung_ = rung; }

  // Steps down to the first communicator that passes `check`, and sets `rejections` to one fault
  // that names those which failed, if any did. If none passes, it gives an error and keeps its
  // rung.
  absl::Status Choose(Check check, absl::Status& rejections);

  // Gives up the present communicator because of `finding`. With none left, the error is that
  // finding, followed by `why` and by advice.
  absl::Status StepDown(const absl::Status& finding, std::string_view why);

 private:
  absl::Status GiveUp(const absl::Status& finding, std::string_view why) const;

  std::vector<std::string> names_;
  bool is_named_;
  int64_t rung_ = 0;
};

// A collective call. A communicator of host memory is staged if the device needs that. One that
// lacks the algorithm chooses for itself.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectCommunicator(
    const Registry& registry, std::string_view name, Rendezvous& rendezvous, Device& device,
    LinkTap* tap = nullptr, const std::string& algorithm = "auto");

// For messages: "tcp", or "host (staged through host memory)".
std::string DescribeCommunicator(const Registry& registry, std::string_view name,
                                 const Device& device);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_LADDER_H_
