// A fault that --drill injects underneath the checks, which know nothing of it.

#ifndef LOCKSTEP_CORE_COLLECTIVE_DRILL_H_
#define LOCKSTEP_CORE_COLLECTIVE_DRILL_H_

#include <optional>
#include <string>

#include "core/base/status.h"
#include "core/collective/link_tap.h"

namespace lockstep {

struct Drill {
  enum class Kind { kLink, kFlipWeight, kNanGradient, kSlow, kWrongCompute };

  Kind kind;
  std::string text;  // The flag's value, as the user wrote it.
  int rank = 0;      // Where the fault happens. For a link, this is the receiver.
  int64_t step = 0;  // 0 means from start-up.
  int bit = 0;
  std::optional<size_t> at;  // The 32-bit word whose bit flips, modulo the number of words.
  int64_t milliseconds = 0;

  LinkFault::Kind link_fault = LinkFault::Kind::kZero;
  int from = 0;
  std::optional<int64_t> lasts_steps;
  std::optional<int64_t> only_transfer;  // Counted from 1, from when the drill begins.
  std::string path;  // A communicator's name or "all". Empty means the device's best.
};

// Parses text such as "zero-link:from=0,to=1,step=5", for a job with that many ranks. An error
// begins with `source` and the text.
absl::StatusOr<Drill> ParseDrill(const std::string& text, int ranks,
                                 std::string_view source = "--drill ");

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_DRILL_H_
