#include "core/state/running_checksum.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/base/fault.h"
#include "core/device/checksum.h"

namespace lockstep {
namespace {

constexpr std::string_view kDamageMark = "lockstep/damage";

// In this order, a commit's sections are the first one or two.
constexpr std::array kArenaSections = {&StateChecksums::buffers, &StateChecksums::optimized};
// The rows of results.
constexpr int kBeforeCommit = 0;
constexpr int kAfterCommit = 1;

// The output of OptimizerDef::checksumming_op.
struct OptimizerReport {
  uint32_t read;
  uint32_t written;
};

}  // namespace

std::vector<ArenaArray> MirroredArraysOf(const StateLayout& layout) {
  std::vector<ArenaArray> arrays;
  for (int array = 0; array < layout.num_arrays(); ++array) {
    if (!layout.is_sharded())
      arrays.push_back(
          {&StateChecksums::optimized, layout.ArrayOffset(array), layout.trained_bytes()});
    if (array <= layout.result_array())
      arrays.push_back(
          {&StateChecksums::buffers, layout.BuffersOffset(array), layout.buffers_bytes()});
  }
  std::erase_if(arrays, [](const ArenaArray& array) { return array.bytes == 0; });
  return arrays;
}

StateChecksums ChecksumState(const StateLayout& layout, std::span<const char> arena) {
  CHECK_EQ(arena.size(), layout.mirrored_bytes());
  StateChecksums checksums;
  for (const auto& [section, offset, bytes] : MirroredArraysOf(layout))
    checksums.*section += static_cast<uint32_t>(Checksum(&arena[offset], bytes));
  return checksums;
}

// Each word's factor grows by twice the number of words that come before the piece in its array.
void AddToChecksums(const StateLayout& layout, size_t offset, std::string_view bytes,
                    StateChecksums& checksums) {
  uint32_t sum = 0;
  const char* const end = bytes.data() + bytes.size();
  for (const char* next = bytes.data(); next < end; next += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, next, sizeof(word));
    sum += word;
  }
  for (const ArenaArray& array : MirroredArraysOf(layout)) {
    if (offset < array.offset || offset >= array.offset + array.bytes) continue;
    const size_t before = (offset - array.offset) / sizeof(uint32_t);
    checksums.*array.section +=
        static_cast<uint32_t>(Checksum(bytes.data(), bytes.size()) + 2 * before * sum);
  }
}

absl::Status DamageFault(std::string_view what, int rank) {
  absl::Status status =
      AsFault(fault::kReplicaMismatch,
              absl::DataLossError(absl::StrCat(what, " in the memory of rank ", rank,
                                               " came to differ from what was written there")),
              std::array{rank});
  status.SetPayload(kDamageMark, {});
  return status;
}

bool IsDamage(const absl::Status& status) { return status.GetPayload(kDamageMark).has_value(); }

absl::StatusOr<std::unique_ptr<RunningChecksum>> RunningChecksum::Create(
    const StateLayout& layout, std::vector<ArenaArray> arrays, Device& device, Stream& stream) {
  std::unique_ptr<RunningChecksum> checksum(new RunningChecksum(stream));
  checksum->arrays_ = std::move(arrays);
  // For each trained variable in each of two shards, a commit has at most one op, and one for the
  // average. The reports beyond its last stay zero.
  const size_t report_bytes = (4 * layout.trained().size() + 1) * sizeof(OptimizerReport);
  LS_TRY_ASSIGN(checksum->reports_, Region::OnDevice(device, report_bytes));
  LS_TRY(Zero(stream, checksum->reports_));
  LS_TRY_ASSIGN(checksum->host_reports_, Region::Pinned(device, report_bytes));
  LS_TRY_ASSIGN(checksum->results_,
                Region::Pinned(device, 2 * checksum->arrays_.size() * sizeof(uint64_t)));
  return checksum;
}

void RunningChecksum::Expect(const StateChecksums& checksums) {
  expected_ = checksums;
  pending_.reset();
  damaged_ = {};
}

absl::Status RunningChecksum::Queue(Region& state, std::span<const ArenaSection> sections,
                                    int row) {
  for (Region* region : {&state, &results_}) LS_TRY(region->BeginUse(stream_));
  uint64_t* const results = results_.buffer().as<uint64_t>() + row * arrays_.size();
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const auto& [section, offset, bytes] = arrays_[i];
    if (std::ranges::count(sections, section) > 0)
      LS_TRY(stream_.Checksum(state.data() + offset, bytes, results + i));
  }
  for (Region* region : {&state, &results_}) LS_TRY(region->EndUse(stream_));
  return absl::OkStatus();
}

StateChecksums RunningChecksum::Total(std::span<const ArenaSection> sections, int row) const {
  const uint64_t* const results = results_.buffer().as<uint64_t>() + row * arrays_.size();
  StateChecksums total;
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (std::ranges::count(sections, arrays_[i].section) > 0)
      total.*arrays_[i].section += static_cast<uint32_t>(results[i]);
  }
  return total;
}

absl::Status RunningChecksum::Follow(Region& state, bool is_reported,
                                     absl::FunctionRef<absl::Status()> commit) {
  LS_TRY(Collect());
  const auto sections = std::span<const ArenaSection>(kArenaSections).first(is_reported ? 1 : 2);
  LS_TRY(Queue(state, sections, kBeforeCommit));
  LS_TRY(commit());
  if (is_reported) LS_TRY(Copy(stream_, host_reports_, reports_, reports_.size()));
  LS_TRY(Queue(state, sections, kAfterCommit));
  pending_ = sections;
  return absl::OkStatus();
}

// Takes in the checksums of a commit that has not been judged.
absl::Status RunningChecksum::Collect() {
  if (!pending_) return absl::OkStatus();
  LS_TRY(results_.AwaitIdle());  // The reports were copied before the last of these was queued.
  StateChecksums read = Total(*pending_, kBeforeCommit);
  StateChecksums written = Total(*pending_, kAfterCommit);
  if (std::ranges::count(*pending_, &StateChecksums::optimized) == 0) {
    for (const OptimizerReport& report :
         std::span(host_reports_.buffer().as<OptimizerReport>(),
                   host_reports_.size() / sizeof(OptimizerReport))) {
      read.optimized += report.read;
      written.optimized += report.written;
    }
  }
  Compare(read);
  expected_ = written;
  pending_.reset();
  return absl::OkStatus();
}

void RunningChecksum::Compare(const StateChecksums& found) {
  if (found.buffers != expected_.buffers) damaged_ = "the model's buffers";
  if (found.optimized != expected_.optimized) damaged_ = "the weights or the optimizer's state";
}

absl::Status RunningChecksum::Judge(int rank) {
  LS_TRY(Collect());
  return damaged_.empty() ? absl::OkStatus() : DamageFault(damaged_, rank);
}

absl::StatusOr<StateChecksums> RunningChecksum::Read(Region& state) {
  LS_TRY(Collect());
  LS_TRY(Queue(state, kArenaSections, kBeforeCommit));
  LS_TRY(results_.AwaitIdle());
  return Total(kArenaSections, kBeforeCommit);
}

absl::Status RunningChecksum::Adopt(Region& state) {
  LS_TRY_ASSIGN(const StateChecksums found, Read(state));
  Expect(found);
  return absl::OkStatus();
}

absl::Status RunningChecksum::Verify(Region& state, int rank) {
  LS_TRY_ASSIGN(const StateChecksums found, Read(state));
  Compare(found);
  return Judge(rank);
}

}  // namespace lockstep
