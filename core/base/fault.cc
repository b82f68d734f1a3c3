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

}  // namespace lockstep
