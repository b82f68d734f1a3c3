#ifndef LOCKSTEP_CORE_DATA_SAMPLE_SET_H_
#define LOCKSTEP_CORE_DATA_SAMPLE_SET_H_

#include <cstdint>
#include <span>
#include <string>

namespace lockstep {

// A Bloom filter of samples' hashes. It contains every hash that it was made from, and by chance a
// few others. Saved runs depend on which bits a hash sets, so that must never change.
struct SampleSet {
  static constexpr int kMaxProbes = 16;

  // With 32 bits for each hash, about one other hash in three million is contained. With 10 bits,
  // it is one in a hundred.
  static SampleSet Of(std::span<const uint64_t> hashes, int64_t bits_each);

  bool Contains(uint64_t hash) const;

  std::string bits;  // Empty if the set is.
  int probes = 1;    // How many bits each hash sets.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_SAMPLE_SET_H_
