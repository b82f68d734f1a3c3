// Finds out that an input has changed, by its content. File times cannot do that: they can be put
// back, a shared mapping writes without moving them, and NFS caches them.
//
// The first read of each piece of an input records the piece's hash, and every later read, by any
// process of the machine, must match it. The launcher reads all that a job uses before it starts a
// worker, so the workers get the bytes that it checked and took fingerprints of, or an error.

#ifndef LOCKSTEP_CORE_FILES_FIRST_HASHES_H_
#define LOCKSTEP_CORE_FILES_FIRST_HASHES_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "core/base/file.h"

namespace lockstep {

// Keeps the first change that a process has found in a job's inputs. Every later read fails with
// it, so a caller that cannot pass on a read's error does not hide it. It is thread-safe.
class InputHealth {
 public:
  absl::Status status() const { return has_failed_ ? error_ : absl::OkStatus(); }
  // Returns the first error that was given.
  absl::Status Fail(const absl::Status& error);

 private:
  std::once_flag once_;
  std::atomic<bool> has_failed_ = false;
  absl::Status error_;
};

// The hashes of some numbered pieces. It is thread-safe.
class FirstHashes {
 public:
  // `table` is writable, and has a uint64_t for each piece, which is 0 until the piece is read.
  FirstHashes(std::shared_ptr<Mapping> table, std::shared_ptr<InputHealth> health)
      : table_(std::move(table)), health_(std::move(health)) {}

  absl::Status status() const { return health_->status(); }

  // Whether `bytes`, which must be the caller's own copy, are what the piece first held.
  bool Accepts(size_t piece, std::string_view bytes) const;

  // Follows a read of `path` that was not accepted. The file may be being written again with the
  // same bytes, so this repeats `read` until it succeeds or the file has settled. The error is
  // DATA_LOSS.
  absl::Status Retry(const std::string& path, absl::FunctionRef<bool()> read) const;

  // Reads a file that is one piece.
  absl::StatusOr<std::string> ReadWhole(size_t piece, const std::string& path,
                                        size_t max_bytes) const;

 private:
  std::atomic_ref<uint64_t> HashOf(size_t piece) const;

  std::shared_ptr<Mapping> table_;
  std::shared_ptr<InputHealth> health_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_FILES_FIRST_HASHES_H_
