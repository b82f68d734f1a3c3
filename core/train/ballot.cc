#include "core/train/ballot.h"

#include <array>

namespace lockstep {
namespace {

using Votes = std::array<int32_t, 3>;

}  // namespace

absl::StatusOr<Ballot> Ballot::Create(const RankContext& rank) {
  Ballot ballot(rank.communicator);
  LS_TRY_ASSIGN(ballot.stream_, rank.device.NewStream());
  LS_TRY_ASSIGN(ballot.votes_, Region::OnDevice(rank.device, sizeof(Votes)));
  return ballot;
}

absl::StatusOr<Wishes> Ballot::Hold(Wishes own) {
  Votes votes = {own.stop ? 1 : 0, own.save ? 1 : 0, own.regroup ? 1 : 0};
  LS_TRY(Upload(*stream_, votes_, votes.data()));
  LS_TRY(communicator_.AllReduce(votes_.data(), votes.size(), DType::kI32));
  LS_TRY(Download(*stream_, votes.data(), votes_));
  return Wishes{votes[0] > 0, votes[1] > 0, votes[2] > 0};
}

}  // namespace lockstep
