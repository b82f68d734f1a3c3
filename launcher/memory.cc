#include "launcher/memory.h"

#include <bit>

#include "core/base/resources.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

// Libraries take some of a device's memory for themselves.
constexpr double kUsableShare = 0.8;

std::string TryMicroBatches(int64_t size) {
  return absl::StrCat("set train.micro_batch_size: ", size);
}

uint64_t OnDevice(const MemoryEstimate& memory) { return memory.total() - memory.snapshot; }

absl::Status CheckHostMemory(const JobPlan& plan, bool holds_all) {
  const MemoryEstimate memory = plan.EstimateMemory();
  const uint64_t needed = holds_all ? memory.total() : memory.snapshot;
  const uint64_t available = AvailableMemory();
  if (needed <= available / plan.ranks()) return absl::OkStatus();
  std::string_view advice = needed <= available ? "use fewer ranks" : "use a smaller model";
  if (holds_all && 2 * memory.activations > needed) advice = "lower train.micro_batch_size";
  return Invalid("the job needs ", FormatBytes(needed), " per rank on ",
                 Plural(plan.ranks(), "rank"), " but the machine has ", FormatBytes(available),
                 "; ", advice);
}

absl::Status CheckDeviceMemory(const JobPlan& plan, const std::string& device, uint64_t available,
                               int64_t ranks) {
  const MemoryEstimate memory = plan.EstimateMemory();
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

absl::Status CheckMemory(const JobPlan& plan, const Inventory& inventory) {
  const int64_t devices = std::ssize(inventory.memory_bytes);
  for (int64_t i = 0; i < std::min<int64_t>(devices, plan.ranks()); ++i) {
    LS_TRY(At(
        plan.job().train.origin,
        CheckDeviceMemory(plan, inventory.devices[i].substr(0, inventory.devices[i].find(',')),
                          inventory.memory_bytes[i], EvenShare(plan.ranks(), devices, i).size())));
  }
  return At(plan.job().train.origin, CheckHostMemory(plan, /*holds_all=*/devices == 0));
}

absl::Status AdviseOnMemory(const JobPlan& plan, const absl::Status& error) {
  if (!IsOutOfDeviceMemory(error)) return error;
  const MemoryEstimate memory = plan.EstimateMemory();
  const bool can_split =
      plan.micro_batch_size() > 1 && memory.activations / 2 > plan.layout().trained_bytes();
  return OutOfDeviceMemory(absl::StrCat(
      error.message(), "; a rank needs at least ", FormatBytes(OnDevice(memory)),
      " in all, so stop other programs there or ",
      can_split ? TryMicroBatches(plan.micro_batch_size() / 2) : "use a smaller model"));
}

}  // namespace lockstep
