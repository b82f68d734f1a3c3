#include "core/data/sampler.h"

#include <bit>
#include <utility>

#include "core/base/random.h"

namespace lockstep {

// A Feistel network permutes the numbers below a power of four. Applying it again until the result
// is below `size` (cycle walking) permutes those.
int64_t Permute(int64_t index, int64_t size, uint64_t key) {
  constexpr int kPasses = 8;
  constexpr int kMinHalfBits = 3;  // Narrower halves mix poorly.
  const int half_bits =
      std::max<int>(kMinHalfBits, (std::bit_width(static_cast<uint64_t>(size - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = index >> half_bits;
    uint64_t right = index & mask;
    for (int pass = 0; pass < kPasses; ++pass) {
      left = std::exchange(right, left ^ (Mix(Derive(key, pass) + right) & mask));
    }
    index = static_cast<int64_t>(left << half_bits | right);
  } while (index >= size);
  return index;
}

// These keys derive from that of epoch 0, which is free because epochs count from 1.
uint64_t KeyFor(uint64_t seed, DataDraw draw) {
  return Derive(Derive(KeyFor(seed, Purpose::kSampleOrder), 0), static_cast<uint64_t>(draw));
}

int64_t Sampler::StepsFor(int64_t samples) const {
  return options_.drop_last ? samples / options_.batch_size
                            : DivideRoundingUp(samples, options_.batch_size);
}

int64_t Sampler::steps_per_epoch() const { return StepsFor(options_.samples); }

int64_t Sampler::LastStepOf(int64_t epoch) const {
  const DataPosition& start = options_.start;
  return start.steps + StepsFor(std::max<int64_t>(options_.samples - start.samples, 0)) +
         (epoch - start.epoch) * steps_per_epoch();
}

bool Sampler::EndsEpoch(int64_t step) const {
  const int64_t later = step - LastStepOf(options_.start.epoch);
  return later >= 0 && later % steps_per_epoch() == 0;
}

GlobalBatch Sampler::BatchAt(int64_t step) const {
  const DataPosition& start = options_.start;
  int64_t epoch = start.epoch;
  int64_t begin = start.samples + (step - 1 - start.steps) * options_.batch_size;
  if (const int64_t later = step - 1 - LastStepOf(epoch); later >= 0) {
    epoch += 1 + later / steps_per_epoch();
    begin = later % steps_per_epoch() * options_.batch_size;
  }
  return {epoch, {begin, std::min(begin + options_.batch_size, options_.samples)}};
}

DataPosition Sampler::PositionAfter(int64_t step) const {
  if (step == options_.start.steps) return options_.start;
  const GlobalBatch batch = BatchAt(step);
  return {step, batch.epoch, batch.positions.end};
}

// Only an epoch's last batch can be short.
std::set<int64_t> Sampler::BatchSizes() const {
  std::set<int64_t> sizes = {largest_batch()};
  for (const int64_t epoch : {options_.start.epoch, options_.start.epoch + 1}) {
    const int64_t step = LastStepOf(epoch);
    if (step > options_.start.steps) sizes.insert(BatchAt(step).positions.size());
  }
  return sizes;
}

int64_t Sampler::SampleAt(int64_t epoch, int64_t position) const {
  if (!options_.shuffle) return position;
  return Permute(position, options_.samples,
                 Derive(KeyFor(options_.seed, Purpose::kSampleOrder), epoch));
}

}  // namespace lockstep
