#include "launcher/job_file/memory.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/train/memory_estimate.h"

namespace lockstep {
namespace {

// Libraries take some of a device's memory for themselves.
constexpr double kUsableShare = 0.8;

// Advises micro-batches of `size`, unless the model cannot train on so few samples.
std::optional<std::string> TryMicroBatches(const JobPlan& plan, int64_t size) {
  const Model& model = plan.model();
  if (size < (model.needs_several_samples.empty() ? 1 : 2)) return std::nullopt;
  std::string advice = absl::StrCat("set train.micro_batch_size: ", size);
  if (model.mixes_samples.empty()) return advice;
  return absl::StrCat(advice, ", which changes the result, as layer '", model.mixes_samples,
                      "' then normalizes groups of ", Plural(size, "sample"));
}

// Advises micro-batches with which a rank that needs `needed` bytes would fit in `available`.
std::optional<std::string> FitMicroBatches(const JobPlan& plan, const MemoryEstimate& memory,
                                           uint64_t needed, uint64_t available) {
  // Several micro-batches need one more copy of the gradient.
  const double room =
      kUsableShare * available - (needed - memory.activations) - plan.layout().trained_bytes();
  const double size = std::max(0.0, room / memory.activations * plan.micro_batch_size());
  return TryMicroBatches(plan, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size))));
}

// Advises micro-batches of half the size, if that frees more than their extra gradient takes.
std::optional<std::string> HalveMicroBatches(const JobPlan& plan, const MemoryEstimate& memory) {
  if (memory.activations / 2 <= plan.layout().trained_bytes()) return std::nullopt;
  return TryMicroBatches(plan, plan.micro_batch_size() / 2);
}

uint64_t OnDevice(const MemoryEstimate& memory) { return memory.total() - memory.snapshot; }

absl::Status CheckHostMemory(const JobPlan& plan, int local_ranks, const MemoryEstimate& memory,
                             bool holds_all) {
  const uint64_t needed = holds_all ? memory.total() : memory.snapshot;
  const uint64_t available = AvailableMemory(SystemRoot());
  if (needed <= available / local_ranks) return absl::OkStatus();
  std::string advice = needed <= available ? "use fewer ranks" : "use a smaller model";
  if (holds_all && 2 * memory.activations > needed)
    advice = FitMicroBatches(plan, memory, needed, available / local_ranks).value_or(advice);
  return Invalid("the job needs ", FormatBytes(needed), " per rank on ",
                 Plural(local_ranks, "rank"), " but the machine has ", FormatBytes(available), "; ",
                 advice);
}

absl::Status CheckDeviceMemory(const JobPlan& plan, const MemoryEstimate& memory,
                               const std::string& device, uint64_t available, int64_t ranks) {
  if (OnDevice(memory) <= available / ranks) return absl::OkStatus();
  return Invalid("the job needs ", FormatBytes(OnDevice(memory) * ranks), " for ",
                 Plural(ranks, "rank"), " on ", device, ", which has ", FormatBytes(available),
                 "; ",
                 FitMicroBatches(plan, memory, OnDevice(memory), available / ranks)
                     .value_or(ranks > 1 ? "use fewer ranks" : "use a smaller model"));
}

absl::Status CheckEstimate(const JobPlan& plan, const MemoryEstimate& memory,
                           const Inventory& inventory, int local_ranks) {
  const int64_t devices = std::ssize(inventory.memory_bytes);
  for (int64_t i = 0; i < std::min<int64_t>(devices, local_ranks); ++i) {
    const int64_t ranks = EvenShare(local_ranks, devices, i).size();
    LS_TRY(CheckDeviceMemory(plan, memory, inventory.devices[i], inventory.memory_bytes[i], ranks));
  }
  return CheckHostMemory(plan, local_ranks, memory, /*holds_all=*/devices == 0);
}

}  // namespace

absl::Status CheckMemory(const JobPlan& plan, const Inventory& inventory, int local_ranks) {
  return At(plan.job().train.origin,
            CheckEstimate(plan, EstimateMemory(plan), inventory, local_ranks));
}

// Activations grow in proportion to the share. The survivors may all be on this machine.
int FewestRanksThatFit(const JobPlan& plan, const Inventory& inventory, int local_ranks) {
  const BatchSplit& split = plan.split(plan.mode());
  if (!split.is_one_group()) return 1;
  MemoryEstimate memory = EstimateMemory(plan);
  const double per_sample = memory.activations / kUsableShare / plan.micro_batch_size();
  for (int left = plan.ranks() - 1; left >= 1; --left) {
    if (split.MicroBatchSize(left) == plan.micro_batch_size()) continue;
    memory.activations = static_cast<size_t>(per_sample * split.MicroBatchSize(left));
    if (!CheckEstimate(plan, memory, inventory, std::min(local_ranks, left)).ok()) return left + 1;
  }
  return 1;
}

std::string HowToNeedLessMemory(const JobPlan& plan) {
  return absl::StrCat(
      plan.ranks() > 1 ? "use fewer ranks, or " : "",
      HalveMicroBatches(plan, EstimateMemory(plan)).value_or("use a smaller model"));
}

absl::Status AdviseOnMemory(const JobPlan& plan, const absl::Status& error) {
  if (!IsOutOfDeviceMemory(error)) return error;
  const MemoryEstimate memory = EstimateMemory(plan);
  return OutOfDeviceMemory(
      absl::StrCat(error.message(), "; a rank needs at least ", FormatBytes(OnDevice(memory)),
                   " in all, so stop other programs there or ",
                   HalveMicroBatches(plan, memory).value_or("use a smaller model")));
}

}  // namespace lockstep
