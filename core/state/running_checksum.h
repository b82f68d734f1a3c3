// Finds bits of a rank's state that have changed by themselves, with no help from a peer.
//
// The state's checksum is kept from commit to commit: that of the bits which a commit reads must be
// that of the bits which the previous one wrote. It is the sum, modulo 2^32, of the checksums of
// the arena's arrays, as core/device/checksum.h defines them. A change to any one word changes it.

#ifndef LOCKSTEP_CORE_STATE_RUNNING_CHECKSUM_H_
#define LOCKSTEP_CORE_STATE_RUNNING_CHECKSUM_H_

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/device/region.h"
#include "core/state/state_layout.h"

namespace lockstep {

// The checksums of the arena's two sections.
struct StateChecksums {
  uint32_t optimized = 0;  // The trained weights and the optimizer's state.
  uint32_t buffers = 0;

  bool operator==(const StateChecksums&) const = default;
};

using ArenaSection = uint32_t StateChecksums::*;

// An array whose words count from 0.
struct ArenaArray {
  ArenaSection section;
  size_t offset;
  size_t bytes;
};

// Those of the arena's mirrored part.
std::vector<ArenaArray> MirroredArraysOf(const StateLayout& layout);

// Gives the checksums of a state's mirrored part in host memory.
StateChecksums ChecksumState(const StateLayout& layout, std::span<const char> arena);
// Adds the terms of some of a tensor's words, which lie at `offset` in the arena.
void AddToChecksums(const StateLayout& layout, size_t offset, std::string_view bytes,
                    StateChecksums& checksums);

// A replica_mismatch fault that IsDamage tells from a difference between ranks.
absl::Status DamageFault(std::string_view what, int rank);
bool IsDamage(const absl::Status& status);

class RunningChecksum {
 public:
  // The layout tells how many reports a commit may give. The stream must outlive it.
  static absl::StatusOr<std::unique_ptr<RunningChecksum>> Create(const StateLayout& layout,
                                                                 std::vector<ArenaArray> arrays,
                                                                 Device& device, Stream& stream);

  // Starts anew, for a state that has these checksums.
  void Expect(const StateChecksums& checksums);
  // Starts anew, with the state as it is. The caller must then make sure that it is right.
  absl::Status Adopt(Region& state);

  // Where the checksumming ops of a commit put their outputs, one after another.
  Region& reports() { return reports_; }
  // Queues a commit, with the checksums around it. With `is_reported`, the commit gives those of
  // the optimized section in reports(). Allocates nothing.
  absl::Status Follow(Region& state, bool is_reported, absl::FunctionRef<absl::Status()> commit);

  // Each gives a DamageFault if the state has changed outside a commit, and goes on doing so until
  // Expect is called. Judge waits for the last commit and looks at what that read. Verify also
  // reads the whole state.
  absl::Status Judge(int rank);
  absl::Status Verify(Region& state, int rank);

  // What the state's checksums should be, as of the last call of Judge or Verify.
  const StateChecksums& expected() const { return expected_; }

 private:
  explicit RunningChecksum(Stream& stream) : stream_(stream) {}
  absl::StatusOr<StateChecksums> Read(Region& state);
  absl::Status Queue(Region& state, std::span<const ArenaSection> sections, int row);
  StateChecksums Total(std::span<const ArenaSection> sections, int row) const;
  absl::Status Collect();
  void Compare(const StateChecksums& found);

  Stream& stream_;
  std::vector<ArenaArray> arrays_;
  Region reports_;
  Region host_reports_;
  Region results_;  // Pinned. Two rows, each with a checksum for each array.
  StateChecksums expected_;
  // Set while a commit has not been judged: the sections whose checksums are in `results_`.
  std::optional<std::span<const ArenaSection>> pending_;
  std::string_view damaged_;  // What has changed, or empty.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_RUNNING_CHECKSUM_H_
