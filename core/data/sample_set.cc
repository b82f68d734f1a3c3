#include "core/data/sample_set.h"

#include <algorithm>

#include "core/base/random.h"

namespace lockstep {
namespace {

uint64_t ProbedBit(const SampleSet& set, uint64_t hash, int probe) {
  return Derive(hash, probe) % (8 * set.bits.size());
}

}  // namespace

SampleSet SampleSet::Of(std::span<const uint64_t> hashes, int64_t bits_each) {
  if (hashes.empty()) return {};
  constexpr int64_t kFewestBytes = 48;
  // Mistakes are rarest with ln 2 probes for each bit.
  SampleSet set = {std::string(std::max(kFewestBytes, std::ssize(hashes) * bits_each / 8), '\0'),
                   static_cast<int>(std::clamp<int64_t>(bits_each * 7 / 10, 1, kMaxProbes))};
  for (const uint64_t hash : hashes) {
    for (int probe = 0; probe < set.probes; ++probe) {
      const uint64_t bit = ProbedBit(set, hash, probe);
      set.bits[bit / 8] = static_cast<char>(set.bits[bit / 8] | (1 << bit % 8));
    }
  }
  return set;
}

bool SampleSet::Contains(uint64_t hash) const {
  if (bits.empty()) return false;
  for (int probe = 0; probe < probes; ++probe) {
    const uint64_t bit = ProbedBit(*this, hash, probe);
    if ((bits[bit / 8] & (1 << bit % 8)) == 0) return false;
  }
  return true;
}

}  // namespace lockstep
