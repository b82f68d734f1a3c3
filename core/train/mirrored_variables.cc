#include "core/train/mirrored_variables.h"

#include "absl/strings/str_join.h"
#include "core/base/fault.h"
#include "core/base/random.h"

namespace lockstep {
namespace {

std::string HashOf(const HostWeights& weights) {
  return absl::StrCat(HashBytes({weights.data(), weights.size()}));
}

absl::Status CheckHashes(const std::vector<std::string>& hashes, const std::string& expected,
                         std::string_view problem) {
  std::vector<size_t> differing;
  for (size_t rank = 0; rank < hashes.size(); ++rank) {
    if (hashes[rank] != expected) differing.push_back(rank);
  }
  if (differing.empty()) return absl::OkStatus();
  return AsFault(
      fault::kReplicaMismatch,
      absl::DataLossError(absl::StrCat("the weights on rank", differing.size() > 1 ? "s " : " ",
                                       absl::StrJoin(differing, ", "), " ", problem)));
}

}  // namespace

absl::StatusOr<MirroredVariables> MirroredVariables::Mirror(const RankContext& rank, Stream& stream,
                                                            size_t bytes,
                                                            const HostWeights& initial) {
  MirroredVariables variables;
  LS_TRY_ASSIGN(variables.region_, Region::OnDevice(rank.device, bytes));
  if (rank.communicator.rank() == 0) {
    CHECK_EQ(initial.size(), bytes);
    LS_TRY(Upload(stream, variables.region_, initial.data()));
  }
  LS_TRY(rank.communicator.Broadcast(variables.region_.data(), bytes, 0));
  LS_TRY_ASSIGN(const HostWeights copy, variables.Read(stream));
  LS_TRY_ASSIGN(const auto sent,
                rank.rendezvous.Exchange("weights sent", HashOf(initial), kSetupTimeout));
  LS_TRY_ASSIGN(const auto received,
                rank.rendezvous.Exchange("weights received", HashOf(copy), kSetupTimeout));
  LS_TRY(CheckHashes(received, sent.front(),
                     "did not arrive as sent; try another cluster.communicator"));
  return variables;
}

absl::StatusOr<HostWeights> MirroredVariables::ReadAgreed(Rendezvous& rendezvous, Stream& stream) {
  LS_TRY_ASSIGN(HostWeights copy, Read(stream));
  LS_TRY_ASSIGN(const auto hashes,
                rendezvous.Exchange("weights read", HashOf(copy), kSetupTimeout));
  LS_TRY(CheckHashes(hashes, hashes.front(), "have come to differ from rank 0's"));
  return copy;
}

absl::StatusOr<HostWeights> MirroredVariables::Read(Stream& stream) {
  HostWeights copy(region_.size());
  LS_TRY(Download(stream, copy.data(), region_));
  return copy;
}

}  // namespace lockstep
