#include "core/reduce/sum_check.h"

#include <array>
#include <bit>
#include <cfloat>
#include <cmath>

#include "core/base/fault.h"
#include "core/graph/autodiff.h"
#include "core/reduce/ballot.h"

namespace lockstep {
namespace {

constexpr int kBucketPort = 0;
constexpr int kSumsPort = 1;

}  // namespace

absl::StatusOr<std::unique_ptr<SumCheck>> SumCheck::Create(const Registry& registry,
                                                           const RankContext& rank, Stream& stream,
                                                           std::span<const TensorSpec> buckets,
                                                           std::span<const BucketTensor> tensors,
                                                           SumCheckOptions options) {
  options.verifies &= rank.communicator.size() > 1;
  if (!options.verifies) options.most_parts = 0;
  std::unique_ptr<SumCheck> check(new SumCheck(rank.communicator, stream, options));
  for (const BucketTensor& tensor : tensors)
    check->total_pieces_ += DivideRoundingUp(tensor.elements.size(), kPieceElements);
  for (int bucket = 0; bucket < std::ssize(buckets); ++bucket) {
    const auto own = std::ranges::equal_range(tensors, bucket, {}, &BucketTensor::bucket);
    LS_TRY(check->PrepareBucket(registry, rank, bucket, buckets[bucket], own));
  }
  size_t workspace_bytes = 0;
  for (const auto& programs : check->programs_) {
    for (const Program& program : programs)
      workspace_bytes = std::max(workspace_bytes, program.workspace_bytes());
  }
  LS_TRY_ASSIGN(check->workspace_, rank.device.Allocate(workspace_bytes));
  check->host_sums_.resize((1 + options.most_parts) * check->total_pieces_);
  check->expectations_.resize(check->total_pieces_);
  check->norms_.resize(check->total_pieces_ + 1);
  LS_TRY_ASSIGN(check->sums_,
                Region::OnDevice(rank.device, std::span(check->host_sums_).size_bytes()));
  return check;
}

absl::Status SumCheck::PrepareBucket(const Registry& registry, const RankContext& rank, int index,
                                     const TensorSpec& bucket,
                                     std::span<const BucketTensor> tensors) {
  const size_t first_piece = pieces_.size();
  const int self = communicator_.rank();
  const auto slices = options_.slices.find(index);
  // Gives the rank that sums the piece at `begin`, and its twin.
  const auto owners_at = [&](int64_t begin) -> std::pair<int, int> {
    if (slices == options_.slices.end()) return {self, self};
    const auto slice = std::ranges::find_if(slices->second, [&](const TwinnedSlice& other) {
      return other.elements.begin <= begin && begin < other.elements.end;
    });
    return {slice - slices->second.begin(), slice->twin};
  };
  Ints bounds;
  Ints result_bounds;
  for (const BucketTensor& tensor : tensors) {
    for (int64_t begin = tensor.elements.begin; begin < tensor.elements.end;
         begin += kPieceElements) {
      const int64_t end = std::min(begin + kPieceElements, tensor.elements.end);
      bounds.insert(bounds.end(), {begin, end});
      const auto [owner, twin] = owners_at(begin);
      pieces_.push_back({tensor.name, bucket.dtype, end - begin, std::nullopt,
                         owner == self && bucket.dtype == DType::kF32});
      if (owner != self && twin != self) continue;
      pieces_.back().row = first_piece + result_bounds.size() / 2;
      result_bounds.insert(result_bounds.end(), {begin, end});
    }
  }
  LS_TRY_ASSIGN(const SumOps* ops, registry.Find<SumOps>(SumOps::kName));
  std::vector<Program>& programs = programs_.emplace_back();
  for (int table = 0; table <= options_.most_parts; ++table) {
    Program& program = programs.emplace_back();
    if (table == 0 && result_bounds.empty()) continue;
    Graph graph(registry);
    const Attrs attrs = {{"bounds", table == 0 ? result_bounds : bounds},
                         {"signs", options_.verifies},
                         {"squares", table == 0}};
    LS_TRY_ASSIGN(const ValueId sums,
                  graph.Apply(ops->project, {graph.Input(bucket, Location{kBucketPort})}, attrs));
    graph.Store(sums, {kSumsPort, (table * total_pieces_ + first_piece) * sizeof(Sums)});
    LS_TRY_ASSIGN(program, Program::Compile(graph, rank.device, rank.timeline));
  }
  return absl::OkStatus();
}

absl::Status SumCheck::NoteOwn(int bucket, int part, Region& sums) {
  if (!options_.verifies) return absl::OkStatus();
  return programs_[bucket].at(1 + part).Run(stream_, workspace_, std::array{&sums, &sums_});
}

absl::Status SumCheck::NoteResult(int bucket, Region& sums) {
  return programs_[bucket].front().Run(stream_, workspace_, std::array{&sums, &sums_});
}

absl::StatusOr<SumVerdict> SumCheck::Judge(int parts) {
  LS_TRY(Download(stream_, host_sums_.data(), sums_));
  SumVerdict verdict;
  const auto canary = static_cast<double>(1 + ++checks_ % 1'000'003);
  if (options_.verifies) LS_TRY(AddUpExpectations(parts, canary, verdict));
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (!pieces_[i].row) continue;
    if (options_.verifies) {
      LS_TRY(CheckPiece(i, canary, verdict));
    } else if (!std::isfinite(host_sums_[*pieces_[i].row].size) && verdict.overflowed == nullptr) {
      verdict.overflowed = &pieces_[i].tensor;
    }
  }
  LS_TRY_ASSIGN(verdict.squared_norm, AddUpNorms());
  return verdict;
}

// The norms are added in the pieces' order, so the total does not depend on who took which.
absl::StatusOr<double> SumCheck::AddUpNorms() {
  for (size_t i = 0; i < pieces_.size(); ++i) {
    const Piece& piece = pieces_[i];
    norms_[i] = piece.is_counted ? std::bit_cast<uint64_t>(host_sums_[*piece.row].size) : 0;
  }
  if (!options_.slices.empty())
    LS_TRY(SumChecked(communicator_, norms_, checks_, "the gradient's norms"));
  double total = 0;
  for (size_t i = 0; i < pieces_.size(); ++i) total += std::bit_cast<double>(norms_[i]);
  return total;
}

absl::Status SumCheck::AddUpExpectations(int parts, double canary, SumVerdict& verdict) {
  for (size_t i = 0; i < pieces_.size(); ++i) {
    Expectation& expected = expectations_[i] = {0, 0, canary};
    for (int part = 0; part < parts; ++part) {
      const Sums& own = host_sums_[(1 + part) * pieces_.size() + i];
      expected.signed_sum += own.signed_sum;
      expected.l1_norm += own.size;
    }
    if (!std::isfinite(expected.l1_norm) && verdict.own_nonfinite == nullptr)
      verdict.own_nonfinite = &pieces_[i].tensor;
  }
  return communicator_.AllReduceHost(
      expectations_.data(),
      static_cast<int64_t>(std::span(expectations_).size_bytes() / sizeof(double)), DType::kF64);
}

absl::Status SumCheck::CheckPiece(size_t index, double canary, SumVerdict& verdict) const {
  const Piece& piece = pieces_[index];
  const Expectation& expected = expectations_[index];
  const double result = host_sums_[*piece.row].signed_sum;
  const bool is_narrow = piece.dtype == DType::kF32;
  const auto elements = static_cast<double>(piece.elements);
  // Each addition between ranks rounds an element once, or flushes it to zero. Then there is the
  // rounding of the float64 sums that are being compared. The factor covers terms of higher order.
  const double between_ranks = options_.depth * (is_narrow ? FLT_EPSILON : DBL_EPSILON) / 2;
  const double in_sums = (elements + options_.most_parts + communicator_.size()) * DBL_EPSILON;
  const double bound =
      1.01 * (between_ranks + in_sums) * expected.l1_norm +
      elements * 2 * options_.most_parts * communicator_.size() * (is_narrow ? FLT_MIN : DBL_MIN);

  if (expected.canary == canary * communicator_.size()) {
    if (!std::isfinite(expected.l1_norm)) {
      verdict.is_incomplete = true;
      return absl::OkStatus();
    }
    if (!std::isfinite(result) && expected.l1_norm + bound > (is_narrow ? FLT_MAX : DBL_MAX)) {
      if (verdict.overflowed == nullptr) verdict.overflowed = &piece.tensor;
      return absl::OkStatus();
    }
    if (std::abs(result - expected.signed_sum) <= bound) return absl::OkStatus();
  }
  const int rank = communicator_.rank();
  return AsFault(fault::kBadReduction,
                 absl::DataLossError(absl::StrCat("the sum over the ranks of ", piece.tensor,
                                                  " came out wrong on rank ", rank)),
                 std::array{rank});
}

}  // namespace lockstep
