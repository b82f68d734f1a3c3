#include "core/base/hash.h"

#include <xxhash.h>

#include "core/base/hash_wide.h"
#include "core/base/status.h"

namespace lockstep {

uint64_t HashBytes(std::string_view bytes) {
  static const auto kHash = __builtin_cpu_supports("avx512f") ? HashWithAvx512
                            : __builtin_cpu_supports("avx2")  ? HashWithAvx2
                                                              : XXH3_64bits;
  return kHash(bytes.data(), bytes.size());
}

std::string FormatHash(uint64_t hash) { return absl::StrCat(absl::Hex(hash, absl::kZeroPad16)); }

Hasher::Hasher() : state_(XXH3_createState(), XXH3_freeState) {
  CHECK(XXH3_64bits_reset(state_.get()) == XXH_OK);
}

void Hasher::Add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

uint64_t Hasher::hash() const { return XXH3_64bits_digest(state_.get()); }

}  // namespace lockstep
