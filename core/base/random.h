// Counter-based randomness: a draw is a pure function of a key, so it cannot depend on which rank
// or thread makes it. Saved runs depend on these functions; their results must never change.

#ifndef LOCKSTEP_CORE_BASE_RANDOM_H_
#define LOCKSTEP_CORE_BASE_RANDOM_H_

#include <cstdint>

namespace lockstep {

// What a seed's draws are for. Each purpose gets keys of its own.
enum class Purpose : uint64_t { kInitialWeights = 1, kSampleOrder = 2, kLayerDraws = 3 };

// The SplitMix64 finalizer: a bijection in which each input bit affects every output bit.
constexpr uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Returns the `index`th sub-key of `key`. The result can also be used as 64 random bits.
constexpr uint64_t Derive(uint64_t key, uint64_t index) {
  return Mix(Mix(key) + (index + 1) * 0x9e3779b97f4a7c15);
}

constexpr uint64_t KeyFor(uint64_t seed, Purpose purpose) {
  return Derive(seed, static_cast<uint64_t>(purpose));
}

// Maps random bits to a number strictly between 0 and 1.
constexpr double ToUnitInterval(uint64_t bits) {
  return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52;
}

// Returns random bits from the system, for names and secrets that must differ between runs.
uint64_t FreshNonce();

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_RANDOM_H_
