#include "core/collective/error_text.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/fault.h"

namespace lockstep {

std::string ErrorAsText(const absl::Status& error) {
  return absl::StrCat(error.raw_code(), "\n", FaultKindOf(error), "\n",
                      absl::StrJoin(FaultRanksOf(error), ","), "\n", error.message());
}

absl::Status ErrorFromText(std::string_view text) {
  constexpr size_t kLines = 4;
  const std::vector<std::string_view> lines =
      absl::StrSplit(text, absl::MaxSplits('\n', kLines - 1));
  int code = 0;
  if (lines.size() != kLines || !absl::SimpleAtoi(lines[0], &code))
    return absl::InternalError("a peer's message cannot be read");
  std::vector<int> ranks;
  for (const std::string_view number : absl::StrSplit(lines[2], ',')) {
    if (int rank = 0; absl::SimpleAtoi(number, &rank)) ranks.push_back(rank);
  }
  return AsFault(lines[1], {static_cast<absl::StatusCode>(code), lines[3]}, ranks);
}

}  // namespace lockstep
