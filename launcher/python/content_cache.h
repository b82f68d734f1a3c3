#ifndef LOCKSTEP_LAUNCHER_PYTHON_CONTENT_CACHE_H_
#define LOCKSTEP_LAUNCHER_PYTHON_CONTENT_CACHE_H_

#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/functional/function_ref.h"
#include "core/base/hash.h"
#include "core/files/scratch_file.h"

namespace lockstep {

// Gives `write` the bytes that `compute` gives, or that it once gave for the same `key`, which must
// be a hash of all that they depend on. They are kept in $LOCKSTEP_CACHE/prepared, by default under
// ~/.cache/lockstep. Processes that ask for one key at the same time compute it once. An entry that
// is damaged is computed again, and a cache that cannot be written, or that is open to other users,
// is done without.
absl::Status WriteCached(uint64_t key,
                         absl::FunctionRef<absl::StatusOr<std::shared_ptr<Mapping>>()> compute,
                         ByteSink write);

// Like WriteCached, for files that `fill` writes into an empty folder. Gives that folder. If the
// cache cannot be used, it is a temporary one that lasts until this process exits.
absl::StatusOr<std::filesystem::path> CachedFolder(
    uint64_t key, absl::FunctionRef<absl::Status(const std::filesystem::path&)> fill);

// Adds the name and the bytes of a file to a key.
absl::Status AddFileToKey(const std::filesystem::path& file, Hasher& key);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PYTHON_CONTENT_CACHE_H_
