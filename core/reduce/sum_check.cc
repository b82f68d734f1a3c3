#include "core/reduce/sum_check.h"

#include <array>
#include <bit>
#include <cmath>

#include "core/graph/autodiff.h"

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
  check->claims_.resize(check->total_pieces_);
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
  if (options_.verifies) LS_TRY(AddUpClaims(parts, verdict));
  for (size_t i = 0; i < pieces_.size(); ++i) {
    LS_TRY_ASSIGN(const PieceVerdict found, JudgePiece(i));
    verdict.is_incomplete |= found == PieceVerdict::kUnchecked;
    if (found == PieceVerdict::kOverflowed && verdict.overflowed == nullptr)
      verdict.overflowed = &pieces_[i].tensor;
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
  if (!options_.slices.empty()) LS_TRY(communicator_.SumExactly(norms_, "the gradient's norms"));
  double total = 0;
  for (size_t i = 0; i < pieces_.size(); ++i) total += std::bit_cast<double>(norms_[i]);
  return total;
}

absl::Status SumCheck::AddUpClaims(int parts, SumVerdict& verdict) {
  for (size_t i = 0; i < pieces_.size(); ++i) {
    Claim& claim = claims_[i] = {};
    for (int part = 0; part < parts; ++part) {
      const Sums& own = host_sums_[(1 + part) * pieces_.size() + i];
      claim.signed_sum += own.signed_sum;
      claim.l1_norm += own.size;
    }
    if (!std::isfinite(claim.l1_norm) && verdict.own_nonfinite == nullptr)
      verdict.own_nonfinite = &pieces_[i].tensor;
  }
  return communicator_.AddUp(claims_);
}

absl::StatusOr<PieceVerdict> SumCheck::JudgePiece(size_t index) const {
  const Piece& piece = pieces_[index];
  if (!piece.row) return PieceVerdict::kRight;  // Other ranks judge it.
  const Sums& result = host_sums_[*piece.row];
  if (!options_.verifies)
    return std::isfinite(result.size) ? PieceVerdict::kRight : PieceVerdict::kOverflowed;
  return communicator_.Judge(claims_[index], result.signed_sum,
                             {piece.dtype, piece.elements, options_.depth, options_.most_parts},
                             piece.tensor);
}

}  // namespace lockstep
