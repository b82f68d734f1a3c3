#include "launcher/job_file/memory.h"

#include <bit>

#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/train/memory_estimate.h"

namespace lockstep {
namespace {

// Libraries take some of a device's memory for themselves.
constexpr double kUsableShare = 0.8;

// To be added to advice on the size of micro-batches.
std::string WarnOfGroups(const JobPlan& plan) {
  const std::string& layer = plan.model().mixes_samples;
  if (layer.empty()) return "";
  return absl::StrCat(", which changes the result, as layer '", layer,
                      "' normalizes each micro-batch of a given size alone");
}

std::string TryMicroBatches(const JobPlan& plan, int64_t size) {
  return absl::StrCat("set train.micro_batch_size: ", size, WarnOfGroups(plan));
}

uint64_t OnDevice(const MemoryEstimate& memory) { return memory.total() - memory.snapshot; }

absl::Status CheckHostMemory(const JobPlan& plan, int local_ranks, const MemoryEstimate& memory,
                             bool holds_all) {
  const uint64_t needed = holds_all ? memory.total() : memory.snapshot;
  const uint64_t available = AvailableMemory();
  if (needed <= available / local_ranks) return absl::OkStatus();
  std::string advice = needed <= available ? "use fewer ranks" : "use a smaller model";
  if (holds_all && 2 * memory.activations > needed)
    advice = "lower train.micro_batch_size" + WarnOfGroups(plan);
  return Invalid("the job needs ", FormatBytes(needed), " per rank on ",
                 Plural(local_ranks, "rank"), " but the machine has ", FormatBytes(available), "; ",
                 advice);
}

absl::Status CheckDeviceMemory(const JobPlan& plan, const MemoryEstimate& memory,
                               const std::string& device, uint64_t available, int64_t ranks) {
  if (OnDevice(memory) <= available / ranks) return absl::OkStatus();
  // Several micro-batches need one more copy of the gradient.
  const double room = kUsableShare * available / ranks - (OnDevice(memory) - memory.activations) -
                      plan.layout().trained_bytes();
  const auto size = static_cast<int64_t>(room / memory.activations * plan.micro_batch_size());
  return Invalid(
      "the job needs ", FormatBytes(OnDevice(memory) * ranks), " for ", Plural(ranks, "rank"),
      " on ", device, ", which has ", FormatBytes(available), "; ",
      size >= 1   ? TryMicroBatches(plan, static_cast<int64_t>(std::bit_floor<uint64_t>(size)))
      : ranks > 1 ? "use fewer ranks"
                  : "use a smaller model");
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

absl::Status AdviseOnMemory(const JobPlan& plan, const absl::Status& error) {
  if (!IsOutOfDeviceMemory(error)) return error;
  const MemoryEstimate memory = EstimateMemory(plan);
  const bool can_split =
      plan.micro_batch_size() > 1 && memory.activations / 2 > plan.layout().trained_bytes();
  return OutOfDeviceMemory(absl::StrCat(
      error.message(), "; a rank needs at least ", FormatBytes(OnDevice(memory)),
      " in all, so stop other programs there or ",
      can_split ? TryMicroBatches(plan, plan.micro_batch_size() / 2) : "use a smaller model"));
}

}  // namespace lockstep
