#include "launcher/protocol/report.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/base/fault.h"

namespace lockstep {

// Not as JSON, since a path need not be UTF-8. No field can hold a NUL.
std::string EncodeReport(const Report& report) {
  constexpr std::string_view kNul("\0", 1);
  return absl::StrCat(static_cast<int>(report.kind), kNul, report.step, kNul, report.text, kNul,
                      PackStatus(report.error));
}

absl::StatusOr<Report> DecodeReport(std::string_view encoded) {
  const std::vector<std::string> fields = absl::StrSplit(encoded, '\0');
  int kind = 0;
  int64_t step = 0;
  if (fields.size() != 4 || !absl::SimpleAtoi(fields[0], &kind) ||
      !absl::SimpleAtoi(fields[1], &step)) {
    return absl::InternalError("a worker's report cannot be read");
  }
  return Report{static_cast<Report::Kind>(kind), step, fields[2], UnpackStatus(fields[3])};
}

}  // namespace lockstep
