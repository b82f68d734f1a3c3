#ifndef LOCKSTEP_CORE_STATE_SHARD_SERVICE_H_
#define LOCKSTEP_CORE_STATE_SHARD_SERVICE_H_

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/collective/communicator.h"
#include "core/state/snapshot_memory.h"
#include "core/state/weights.h"

namespace lockstep {

struct WrittenFile {
  uint64_t bytes = 0;
  uint64_t hash = 0;
};

// Gives the ranks that write a save the shards in all machines' snapshots. Each shard has a
// *server*, on the writer's own machine if that has the shard.
//
// The ranks go through rounds together, in each of which a writer may ask one thing of every rank.
// So the writers of separate folders go on at once, and none needs more memory than for one
// request.
class ShardService {
 public:
  // Writes a shard's file into the draft of that name, if this rank sees the draft.
  using WriteShard = std::function<absl::StatusOr<WrittenFile>(
      const std::string& draft, const ShardMap&, int shard, const ArenaSource&)>;

  // `holders` has the ranks whose snapshots hold each shard, and `memories` each rank's snapshot's
  // id. `own` describes this rank's. `peers` moves host memory, and is null for a rank that has no
  // group.
  ShardService(SnapshotMemory memory, const ShardChecksums& own, ShardMap map,
               const ShardOwners& holders, std::vector<uint64_t> memories, Communicator* peers,
               WriteShard write);

  const ShardMap& map() const { return map_; }

  // These four are for a writer. Each is a round or more, which the other ranks serve.
  ArenaSource arena();
  // Has the servers write their shards' files at once. One that did not, as it sees another folder
  // or has failed, gives nothing.
  absl::StatusOr<std::vector<std::optional<WrittenFile>>> HaveWritten(const std::string& draft);
  // A DamageFault if a shard is not what its snapshot's label says.
  absl::Status Check();
  // Lets the other writers go on while this one waits.
  absl::Status Yield();

  // Every rank calls this last.
  absl::Status ServeUntilAllAreDone();

 private:
  enum class Wish : int32_t { kDone, kNothing, kRead, kWrite, kCheck };
  struct Request {
    size_t ReplyBytes() const;

    Wish wish = Wish::kNothing;
    int32_t shard = 0;
    uint64_t offset = 0;  // In the shard.
    uint64_t bytes = 0;
    std::array<char, 128> draft = {};
  };
  struct Reply {
    uint64_t is_ok = 0;
    WrittenFile file;
  };

  absl::StatusOr<std::string_view> Read(size_t offset, size_t bytes, std::string& buffer);
  absl::StatusOr<std::vector<Reply>> AskForEachShard(Request request);
  // Leaves the replies in `replies_`, in rank order. It gives whether any rank is not done.
  absl::StatusOr<bool> Round(const std::vector<Request>& requests);
  absl::Status AllToAll(const void* out, std::span<const size_t> sent, void* in,
                        std::span<const size_t> received);
  void Answer(const Request& request, std::string& out);

  const SnapshotMemory memory_;
  const ShardChecksums own_;
  const ShardMap map_;
  const std::vector<uint64_t> memories_;  // By rank.
  Communicator* const peers_;
  const WriteShard write_;
  std::vector<int> servers_;  // By shard.
  std::string replies_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SHARD_SERVICE_H_
