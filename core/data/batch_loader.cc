#include "core/data/batch_loader.h"

#include <algorithm>
#include <cstring>

#include "core/base/parallel.h"
#include "core/base/resources.h"
#include "core/data/augment.h"
#include "core/data/level_uploader.h"

namespace lockstep {
namespace {

// Samples that are only copied and converted are worth a thread for every so many bytes.
int ThreadsToRead(const Column& inputs, size_t bytes) {
  constexpr size_t kBytesPerThread = 2 << 20;
  const auto worth = static_cast<int>(std::min<size_t>(bytes / kBytesPerThread, ShareOfCores()));
  return std::max(ThreadsFor(inputs), worth);
}

}  // namespace

BatchLoader::BatchLoader(const Source& source) : source_(source) {}

absl::StatusOr<std::unique_ptr<BatchLoader>> BatchLoader::Start(const Registry& registry,
                                                                Device& device,
                                                                const Source& source) {
  std::unique_ptr<BatchLoader> loader(new BatchLoader(source));
  LS_TRY_ASSIGN(loader->stream_, device.NewStream("loader"));
  const size_t bytes = source.layout.Bytes(source.share.micro_batch_size);
  for (Slot& slot : loader->slots_) {
    LS_TRY_ASSIGN(slot.pinned, Region::Pinned(device, bytes));
    LS_TRY_ASSIGN(slot.on_device, Region::OnDevice(device, bytes));
  }
  LS_TRY_ASSIGN(loader->uploader_,
                LevelUploader::Create(registry, device, *loader->stream_, source.dataset,
                                      source.layout, source.share.micro_batch_size));
  loader->sends_levels_ = loader->uploader_ != nullptr;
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
  if (sends_levels_) {
    if (source_.Read(step, batch, micro_batch, block, &uploader_->levels()).ok())
      return uploader_->Upload(slot.on_device, slot.pinned, micro_batch.size());
    // The data has deeper images, or else the read below meets the same error.
    sends_levels_ = false;
  }
  const size_t bytes = source_.layout.Bytes(micro_batch.size());
  if (absl::Status status = source_.Read(step, batch, micro_batch, block); !status.ok()) {
    if (source_.dataset.CheckUnchanged().ok()) return status;
    std::fill(block + BatchLayout::kInputsOffset, block + bytes, 0);
  }
  return Copy(*stream_, slot.on_device, slot.pinned, bytes);
}

absl::Status BatchLoader::Source::Read(int64_t step, const GlobalBatch& batch, Range micro_batch,
                                       char* block, const Levels* levels) const {
  const DrawPosition position = {sampler.seed(), static_cast<uint64_t>(step),
                                 static_cast<uint64_t>(micro_batch.begin)};
  std::memcpy(block, &position, sizeof(position));
  const int64_t count = micro_batch.size();
  const BatchLayout placed = levels != nullptr ? layout.AsLevels() : layout;
  return ParallelFor(count, ThreadsToRead(*dataset.inputs, placed.Bytes(count)), [&](int64_t i) {
    const int64_t sample =
        sampler.SampleAt(batch.epoch, batch.positions.begin + micro_batch.begin + i);
    const DrawPosition own = {position.seed, position.step, position.first_sample + i};
    void* const input = block + placed.InputOffset(i);
    if (dataset.augmentation) {
      LS_TRY(ReadAugmentedInput(dataset, own, sample, levels, input));
    } else {
      LS_TRY(levels != nullptr ? levels->read(sample, static_cast<uint8_t*>(input))
                               : placed.ReadInput(dataset, sample, block, i));
    }
    const TensorSpec& spec = placed.target();
    void* const target = block + placed.TargetsOffset(count) + i * spec.bytes();
    LS_TRY(AugmentsTargets(dataset)
               ? ReadAugmentedTarget(dataset, own, sample, spec.dtype, target)
               : dataset.targets->Read(sample, {0, spec.elements()}, spec.dtype, target));
    return placed.ReadFields(dataset, sample, block, i, count);
  });
}

}  // namespace lockstep
