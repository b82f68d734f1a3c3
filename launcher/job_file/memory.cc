#include "launcher/job_file/memory.h"

#include <bit>

#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/train/memory_estimate.h"

namespace lockstep {
namespace {

// Libraries take some of a device's memory for themselves.
constexpr double kUsableShare = 0.8;

std::string TryMicroBatches(int64_t size) {
  return absl::StrCat("set train.micro_batch_size: ", size);
}

uint64_t OnDevice(const MemoryEstimate& memory) { return memory.total() - memory.snapshot; }

absl::Status CheckHostMemory(int local_ranks, const MemoryEstimate& memory, bool holds_all) {
  const uint64_t needed = holds_all ? memory.total() : memory.snapshot;
  const uint64_t available = AvailableMemory();
  if (needed <= available / local_ranks) return absl::OkStatus();
  std::string_view advice = needed <= available ? "use fewer ranks" : "use a smaller model";
  if (holds_all && 2 * memory.activations > needed) advice = "lower train.micro_batch_size";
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
  return Invalid("the job needs ", FormatBytes(OnDevice(memory) * ranks), " for ",
                 Plural(ranks, "rank"), " on ", device, ", which has ", FormatBytes(available),
                 "; ",
                 size >= 1   ? TryMicroBatches(static_cast<int64_t>(std::bit_floor<uint64_t>(size)))
                 : ranks > 1 ? "use fewer ranks"
                             : "use a smaller model");
}

}  // namespace

absl::Status CheckMemory(const JobPlan& plan, const Inventory& inventory, int local_ranks) {
  const MemoryEstimate memory = EstimateMemory(plan);
  const std::string& origin = plan.job().train.origin;
  const int64_t devices = std::ssize(inventory.memory_bytes);
  for (int64_t i = 0; i < std::min<int64_t>(devices, local_ranks); ++i) {
    const int64_t ranks = EvenShare(local_ranks, devices, i).size();
    LS_TRY(At(origin, CheckDeviceMemory(plan, memory, inventory.devices[i],
                                        inventory.memory_bytes[i], ranks)));
  }
  return At(origin, CheckHostMemory(local_ranks, memory, /*holds_all=*/devices == 0));
}

absl::Status AdviseOnMemory(const JobPlan& plan, const absl::Status& error) {
  if (!IsOutOfDeviceMemory(error)) return error;
  const MemoryEstimate memory = EstimateMemory(plan);
  const bool can_split =
      plan.micro_batch_size() > 1 && memory.activations / 2 > plan.layout().trained_bytes();
  return OutOfDeviceMemory(absl::StrCat(
      error.message(), "; a rank needs at least ", FormatBytes(OnDevice(memory)),
      " in all, so stop other programs there or ",
      can_split ? TryMicroBatches(plan.micro_batch_size() / 2) : "use a smaller model"));
}

}  // namespace lockstep
