#include "lockstep/variable.h"

#include <cstring>

#include "absl/strings/numbers.h"
#include "core/files/input_files.h"
#include "core/state/mirrored_variables.h"

namespace lockstep {
namespace {

// This collective call returns every rank's number, in rank order.
absl::StatusOr<std::vector<uint64_t>> CopyToAllRanks(Rendezvous& group, std::string_view name,
                                                     uint64_t own) {
  LS_TRY_ASSIGN(const auto texts, group.Exchange(name, absl::StrCat(own), kSetupTimeout));
  std::vector<uint64_t> numbers;
  for (const std::string& text : texts) CHECK(absl::SimpleAtoi(text, &numbers.emplace_back()));
  return numbers;
}

}  // namespace

absl::StatusOr<std::vector<float>> SumOverRanks(const RankContext& rank,
                                                std::span<const float> values) {
  LS_TRY_ASSIGN(const auto stream, rank.device.NewStream("sum"));
  LS_TRY_ASSIGN(Region region, Region::OnDevice(rank.device, values.size_bytes()));
  LS_TRY(Upload(*stream, region, values.data()));
  LS_TRY(rank.communicator.AllReduce(region.data(), std::ssize(values), DType::kF32));
  std::vector<float> sum(values.size());
  LS_TRY(Download(*stream, sum.data(), region));
  return sum;
}

MirroredVariable::MirroredVariable(const RankContext& rank, std::unique_ptr<Stream> stream,
                                   size_t size)
    : rank_(rank),
      size_(size),
      stream_(std::move(stream)),
      copy_(std::make_unique<MirroredVariables>(rank.device, *stream_, size * sizeof(float))) {}

MirroredVariable::~MirroredVariable() = default;

absl::StatusOr<std::unique_ptr<MirroredVariable>> MirroredVariable::Create(
    const RankContext& rank, std::span<const float> values) {
  LS_TRY_ASSIGN(const auto sizes,
                CopyToAllRanks(rank.rendezvous, "variable's size", values.size()));
  for (size_t other = 1; other < sizes.size(); ++other) {
    if (sizes[other] == sizes.front()) continue;
    return Invalid("a mirrored variable has size ", sizes.front(), " on rank 0 but ", sizes[other],
                   " on rank ", other, "; give it the same size on every rank");
  }
  if (values.empty()) return Invalid("a mirrored variable needs at least one value");
  LS_TRY_ASSIGN(std::unique_ptr<Stream> stream, rank.device.NewStream("variable"));
  std::unique_ptr<MirroredVariable> variable(
      new MirroredVariable(rank, std::move(stream), values.size()));
  MirroredVariables& copy = *variable->copy_;
  LS_TRY(copy.Assign(BytesOf(values)));
  LS_TRY_ASSIGN(const uint64_t hash, copy.Hash());
  LS_TRY_ASSIGN(const auto hashes, CopyToAllRanks(rank.rendezvous, "variable's hash", hash));
  LS_TRY(copy.Mirror(rank, /*root=*/0, hashes.front(), /*receives=*/rank.rendezvous.rank() != 0));
  return variable;
}

absl::StatusOr<std::vector<float>> MirroredVariable::Read() {
  LS_TRY_ASSIGN(const std::vector<char> bytes, copy_->ReadAgreed(rank_.rendezvous));
  std::vector<float> values(size_);
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

absl::Status MirroredVariable::AddSum(std::span<const float> changes) {
  if (changes.size() != size_) {
    return Invalid("a mirrored variable of size ", size_, " cannot take changes of size ",
                   changes.size());
  }
  LS_TRY_ASSIGN(const std::vector<float> sum, SumOverRanks(rank_, changes));
  LS_TRY_ASSIGN(std::vector<float> values, Read());
  for (size_t i = 0; i < size_; ++i) values[i] += sum[i];
  return copy_->Assign(BytesOf(std::span(values)));
}

}  // namespace lockstep
