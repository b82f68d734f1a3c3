#include "core/data/batch_loader.h"

#include <algorithm>
#include <cstring>

#include "core/base/parallel.h"
#include "core/data/augment.h"

namespace lockstep {
namespace {

constexpr int kMaxThreads = 16;  // Per loader, and each worker on a machine has one.

}  // namespace

absl::Status BatchLayout::ReadSample(const Dataset& dataset, int64_t sample, char* block,
                                     int64_t index, int64_t count) const {
  const auto read = [&](const Column& column, DType dtype, size_t bytes, size_t offset) {
    const Range all = {0, static_cast<int64_t>(bytes / SizeOf(dtype))};
    return column.Read(sample, all, dtype, block + offset + index * bytes);
  };
  LS_TRY(read(*dataset.inputs, input_dtype_, input_bytes_, kInputsOffset));
  return read(*dataset.targets, target_dtype_, target_bytes_, TargetsOffset(count));
}

absl::StatusOr<std::unique_ptr<BatchLoader>> BatchLoader::Start(Device& device,
                                                                const Source& source) {
  std::unique_ptr<BatchLoader> loader(new BatchLoader(source));
  LS_TRY_ASSIGN(loader->stream_, device.NewStream("loader"));
  const size_t bytes = source.layout.Bytes(source.share.micro_batch_size);
  for (Slot& slot : loader->slots_) {
    LS_TRY_ASSIGN(slot.pinned, Region::Pinned(device, bytes));
    LS_TRY_ASSIGN(slot.on_device, Region::OnDevice(device, bytes));
  }
  loader->thread_ = std::thread([self = loader.get()] {
    absl::Status end = self->LoadAll();
    if (end.ok()) end = absl::OutOfRangeError("no micro-batch is left");
    const std::lock_guard lock(self->mutex_);
    self->end_.Update(end);
    self->changed_.notify_all();
  });
  return loader;
}

BatchLoader::~BatchLoader() {
  {
    const std::lock_guard lock(mutex_);
    end_.Update(absl::CancelledError());
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
  for (Slot& slot : slots_) slot.on_device.AwaitIdle().IgnoreError();
}

absl::StatusOr<Region*> BatchLoader::Next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return loaded_ > taken_ || !end_.ok(); });
  if (loaded_ == taken_) return end_;
  Region* batch = &slots_[taken_++ % kSlots].on_device;
  lock.unlock();
  changed_.notify_all();
  return batch;
}

absl::Status BatchLoader::LoadAll() {
  // With nothing to load, the loop would never wait, and never learn that it must stop.
  const auto is_idle = [&](int64_t size) { return source_.share.Samples(size).size() == 0; };
  if (std::ranges::all_of(source_.sampler.BatchSizes(), is_idle)) return absl::OkStatus();
  for (int64_t step = source_.steps.begin; step < source_.steps.end; ++step) {
    const GlobalBatch batch = source_.sampler.BatchAt(step);
    const int64_t size = batch.positions.size();
    for (int64_t index = 0; index < source_.share.CountMicroBatches(size); ++index) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return loaded_ - taken_ < kSlots - 1 || !end_.ok(); });
      LS_TRY(end_);
      Slot& slot = slots_[loaded_ % kSlots];
      lock.unlock();
      LS_TRY(Load(slot, step, batch, source_.share.MicroBatch(size, index)));
      lock.lock();
      ++loaded_;
      changed_.notify_all();
    }
  }
  return absl::OkStatus();
}

absl::Status BatchLoader::Load(Slot& slot, int64_t step, const GlobalBatch& batch,
                               Range micro_batch) {
  LS_TRY(slot.pinned.AwaitIdle());
  char* const block = slot.pinned.data();
  const size_t bytes = source_.layout.Bytes(micro_batch.size());
  if (absl::Status status = source_.Read(step, batch, micro_batch, block); !status.ok()) {
    if (source_.dataset.CheckUnchanged().ok()) return status;
    std::fill(block + BatchLayout::kInputsOffset, block + bytes, 0);
  }
  return Copy(*stream_, slot.on_device, slot.pinned, bytes);
}

absl::Status BatchLoader::Source::Read(int64_t step, const GlobalBatch& batch, Range micro_batch,
                                       char* block) const {
  const DrawPosition position = {sampler.seed(), static_cast<uint64_t>(step),
                                 static_cast<uint64_t>(micro_batch.begin)};
  std::memcpy(block, &position, sizeof(position));
  const int64_t count = micro_batch.size();
  return ParallelFor(count, std::min(ThreadsFor(*dataset.inputs), kMaxThreads), [&](int64_t i) {
    const int64_t sample =
        sampler.SampleAt(batch.epoch, batch.positions.begin + micro_batch.begin + i);
    LS_TRY(layout.ReadSample(dataset, sample, block, i, count));
    if (dataset.augmentation) {
      Augment(dataset, {position.seed, position.step, position.first_sample + i},
              reinterpret_cast<float*>(block + layout.InputOffset(i)));
    }
    return absl::OkStatus();
  });
}

}  // namespace lockstep
