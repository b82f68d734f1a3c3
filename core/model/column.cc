#include "core/model/column.h"

#include <array>
#include <atomic>
#include <cmath>
#include <numeric>
#include <span>

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/parallel.h"
#include "core/base/random.h"
#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/files/input_files.h"

namespace lockstep {
namespace {

// Calls `use(first_element, values)` on each piece of a sample.
template <typename Use>
absl::Status ReadInBlocks(const Column& column, int64_t sample, const Use& use) {
  std::array<double, 1024> block;
  const int64_t elements = column.sample_elements();
  for (int64_t first = 0; first < elements; first += std::ssize(block)) {
    const Range piece = {first, std::min(first + std::ssize(block), elements)};
    LS_TRY(column.Read(sample, piece, DType::kF64, block.data()));
    LS_TRY(use(first, std::span<const double>(block.data(), piece.size())));
  }
  return absl::OkStatus();
}

}  // namespace

bool ValueRule::Allows(double value) const {
  if (value == exception) return true;
  return value >= min && value <= max && (dtype != DType::kI32 || value == std::trunc(value));
}

int64_t Column::sample_elements() const {
  return std::accumulate(shape().begin() + 1, shape().end(), int64_t{1}, std::multiplies<>());
}

absl::Status Column::Check(const ValueRule& rule) const {
  return ParallelFor(shape().front(), ThreadsFor(*this),
                     [&](int64_t sample) { return CheckSample(sample, rule); });
}

absl::Status Column::CheckSample(int64_t sample, const ValueRule& rule) const {
  return ReadInBlocks(*this, sample, [&](int64_t first, std::span<const double> values) {
    const auto wrong = std::ranges::find_if(values, [&](double x) { return !rule.Allows(x); });
    if (wrong == values.end()) return absl::OkStatus();
    return Refuse(sample, first + (wrong - values.begin()), *wrong, rule);
  });
}

absl::Status Column::Refuse(int64_t sample, int64_t element, double value,
                            const ValueRule& rule) const {
  return Invalid(Locate(sample, element), " holds ", FormatNumber(value), ", but ",
                 rule.explanation);
}

std::string Column::Locate(int64_t sample, int64_t /*element*/) const {
  return absl::StrCat(source(), ": sample ", sample, " (counting from 0)");
}

// The fingerprint is a sum, so threads may add to it in any order. Each term depends on its
// sample's index.
uint64_t Column::Fingerprint() const {
  std::atomic<uint64_t> sum = HashBytes(absl::StrJoin(shape(), ","));
  ParallelFor(shape().front(), ThreadsFor(*this), [&](int64_t sample) {
    sum += Derive(HashSample(sample), sample);
    return absl::OkStatus();
  }).IgnoreError();
  return sum;
}

uint64_t Column::HashSample(int64_t sample) const {
  uint64_t hash = 0;
  ReadInBlocks(*this, sample, [&](int64_t, std::span<const double> values) {
    hash = Derive(hash, HashBytes(BytesOf(values)));
    return absl::OkStatus();
  }).IgnoreError();  // Check returns any read error.
  return hash;
}

int ThreadsFor(const Column& column) { return column.decodes() ? ShareOfCores() : 1; }

}  // namespace lockstep
