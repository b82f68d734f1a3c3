#include "core/reduce/exchanger.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <span>

#include "core/base/fault.h"

namespace lockstep {
namespace {

// What travels behind the values. Each field is added up over the ranks, as the values are.
struct ExchangeSeal {
  double projection;  // Onto fixed weights. It is linear, so it must fit the summed values too.
  double l1_norm;     // Bounds the rounding error.
  double nonfinite;   // 1 if a value is not finite.
  double canary;      // Changes at every exchange, so that neither zeros nor stale data pass.
};

constexpr int64_t kSealSize = sizeof(ExchangeSeal) / sizeof(double);

// The weights lie between 1 and 2 and differ, so that values which changed places are noticed.
ExchangeSeal SealValues(std::span<const double> values, double canary) {
  ExchangeSeal seal = {.canary = canary};
  uint32_t weight = 0;
  for (const double value : values) {
    weight += 0x9e3779b9;
    seal.projection += value * (1 + weight * 0x1p-32);
    seal.l1_norm += std::abs(value);
  }
  seal.nonfinite = std::isfinite(seal.l1_norm) ? 0 : 1;
  return seal;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Exchanger>> Exchanger::Create(const RankContext& rank,
                                                             Stream& stream,
                                                             std::vector<int64_t> sizes) {
  std::unique_ptr<Exchanger> exchanger(new Exchanger(rank.communicator, stream));
  if (sizes.empty()) return exchanger;
  LS_TRY_ASSIGN(exchanger->staged_,
                rank.device.AllocatePinned((std::ranges::max(sizes) + kSealSize) * sizeof(double)));
  exchanger->sizes_ = std::move(sizes);
  return exchanger;
}

// The next call's first copy is queued behind this call's last, so one staging buffer is enough.
absl::Status Exchanger::Exchange(double* values, int64_t count) {
  const size_t bytes = count * sizeof(double);
  CHECK_LE(bytes + sizeof(ExchangeSeal), staged_.size());
  LS_TRY(stream_.Copy(staged_.data(), values, bytes));
  LS_TRY(stream_.Synchronize());
  LS_TRY(SumStaged(count));
  return stream_.Copy(values, staged_.data(), bytes);
}

absl::Status Exchanger::ExchangeZeros() {
  if (!sizes_.empty()) LS_TRY(stream_.Synchronize());
  for (const int64_t count : sizes_) {
    std::fill_n(staged_.as<double>(), count, 0);
    LS_TRY(SumStaged(count));
  }
  return absl::OkStatus();
}

absl::Status Exchanger::SumStaged(int64_t count) {
  const std::span<const double> values(staged_.as<double>(), count);
  auto& seal = *reinterpret_cast<ExchangeSeal*>(staged_.as<double>() + count);
  const auto canary = static_cast<double>(1 + ++exchanges_ % 1'000'003);
  seal = SealValues(values, canary);
  LS_TRY(communicator_.AllReduceHost(staged_.data(), count + kSealSize, DType::kF64));

  const int ranks = communicator_.size();
  const ExchangeSeal result = SealValues(values, canary * ranks);
  // Values that were not finite stay so, and the check of the step's gradient deals with them.
  const bool was_nonfinite = seal.nonfinite >= 1 && result.nonfinite == 1;
  const double bound = 4 * static_cast<double>(count + ranks) * DBL_EPSILON * seal.l1_norm;
  const bool fits = std::isfinite(bound) && std::abs(result.projection - seal.projection) <= bound;
  if (seal.canary == result.canary && (was_nonfinite || fits)) return absl::OkStatus();
  const int rank = communicator_.rank();
  return AsFault(
      fault::kBadReduction,
      absl::DataLossError(absl::StrCat(
          "the sum over the ranks of a layer's statistics came out wrong on rank ", rank)),
      std::array{rank});
}

}  // namespace lockstep
