#include "core/data/sampler.h"

#include <bit>
#include <utility>

#include "core/base/random.h"

namespace lockstep {

// A Feistel network permutes the numbers below a power of four. Applying it again until the result
// is below `size` (cycle walking) permutes those.
int64_t Permute(int64_t index, int64_t size, uint64_t key) {
  constexpr int kRounds = 8;
  constexpr int kMinHalfBits = 3;  // Narrower halves mix poorly.
  const int half_bits =
      std::max<int>(kMinHalfBits, (std::bit_width(static_cast<uint64_t>(size - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = index >> half_bits;
    uint64_t right = index & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (Mix(Derive(key, round) + right) & mask));
    }
    index = static_cast<int64_t>(left << half_bits | right);
  } while (index >= size);
  return index;
}

int64_t Sampler::steps_per_epoch() const {
  return options_.drop_last ? options_.samples / options_.batch_size
                            : DivideRoundingUp(options_.samples, options_.batch_size);
}

GlobalBatch Sampler::BatchAt(int64_t step) const {
  const int64_t begin = (step - 1) % steps_per_epoch() * options_.batch_size;
  return {.epoch = (step - 1) / steps_per_epoch() + 1,
          .positions = {begin, std::min(begin + options_.batch_size, options_.samples)}};
}

int64_t Sampler::SampleAt(int64_t epoch, int64_t position) const {
  if (!options_.shuffle) return position;
  return Permute(position, options_.samples,
                 Derive(KeyFor(options_.seed, Purpose::kSampleOrder), epoch));
}

int64_t Share::CountMicroBatches(int64_t batch_size) const {
  return DivideRoundingUp(EvenShare(batch_size, ranks, rank).size(), micro_batch_size);
}

Range Share::MicroBatch(int64_t batch_size, int64_t index) const {
  const Range mine = EvenShare(batch_size, ranks, rank);
  const int64_t begin = mine.begin + index * micro_batch_size;
  return {begin, std::min(begin + micro_batch_size, mine.end)};
}

}  // namespace lockstep
