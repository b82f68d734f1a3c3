// A fault that --drill injects underneath the checks, which know nothing of it.

#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_DRILL_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_DRILL_H_

#include <optional>
#include <string>

#include "core/base/status.h"
#include "core/collective/link_tap.h"

namespace lockstep {

struct Drill {
  enum class Kind { kLink, kFlipWeight, kNanGradient, kSlow };

  Kind kind;
  std::string text;  // As it was written.
  int rank = 0;      // The one that it happens on; a link's receiving end.
  int64_t step = 0;  // 0: from start-up.
  int bit = 0;
  int64_t milliseconds = 0;

  LinkFault::Kind link_fault = LinkFault::Kind::kZero;
  int from = 0;
  std::optional<int64_t> lasts_steps;
  std::optional<int64_t> only_transfer;  // Counted from 1, once it is on.
  std::string path;  // A communicator's name, or "all". Empty: the device's best.
};

// "zero-link:from=0,to=1,step=5", for a job of `ranks`.
absl::StatusOr<Drill> ParseDrill(const std::string& text, int ranks);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_DRILL_H_
