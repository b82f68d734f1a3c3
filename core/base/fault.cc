#include "core/base/fault.h"

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace lockstep {
namespace {

constexpr std::string_view kKindKey = "lockstep/fault";
constexpr std::string_view kRanksKey = "lockstep/ranks";

std::string PayloadOf(const absl::Status& status, std::string_view key) {
  return std::string(status.GetPayload(key).value_or(absl::Cord()));
}

}  // namespace

absl::Status AsFault(std::string_view kind, absl::Status status, std::span<const int> ranks) {
  if (!kind.empty()) status.SetPayload(kKindKey, absl::Cord(kind));
  if (!ranks.empty()) status.SetPayload(kRanksKey, absl::Cord(absl::StrJoin(ranks, ",")));
  return status;
}

std::string FaultKindOf(const absl::Status& status) { return PayloadOf(status, kKindKey); }

std::vector<int> FaultRanksOf(const absl::Status& status) {
  std::vector<int> ranks;
  for (const std::string_view text : absl::StrSplit(PayloadOf(status, kRanksKey), ',')) {
    if (int rank = 0; absl::SimpleAtoi(text, &rank)) ranks.push_back(rank);
  }
  return ranks;
}

std::string PackStatus(const absl::Status& status) {
  return absl::StrCat(status.raw_code(), " ", FaultKindOf(status), " ",
                      PayloadOf(status, kRanksKey), " ", status.message());
}

absl::Status UnpackStatus(std::string_view packed) {
  const std::vector<std::string_view> fields = absl::StrSplit(packed, absl::MaxSplits(' ', 3));
  int code = 0;
  if (fields.size() != 4 || !absl::SimpleAtoi(fields[0], &code)) {
    return absl::InternalError("a peer's message cannot be read");
  }
  absl::Status status = AsFault(fields[1], {static_cast<absl::StatusCode>(code), fields[3]});
  if (!fields[2].empty()) status.SetPayload(kRanksKey, absl::Cord(fields[2]));
  return status;
}

}  // namespace lockstep
