// XXH3, 64 bits: the same in every process and release.

#ifndef LOCKSTEP_CORE_BASE_HASH_H_
#define LOCKSTEP_CORE_BASE_HASH_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace lockstep {

uint64_t HashBytes(std::string_view bytes);

// Returns 16 hexadecimal digits, as xxhsum prints a hash.
std::string FormatHash(uint64_t hash);

// Hashes data in pieces. The result equals HashBytes of the concatenated pieces.
class Hasher {
 public:
  Hasher();

  void Add(std::string_view bytes);
  uint64_t hash() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_HASH_H_
