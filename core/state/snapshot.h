#ifndef LOCKSTEP_CORE_STATE_SNAPSHOT_H_
#define LOCKSTEP_CORE_STATE_SNAPSHOT_H_

#include <functional>

#include "core/state/snapshot_memory.h"
#include "core/state/weights.h"

namespace lockstep {

class ShardService;

// What a writer gets.
struct Snapshot {
  SaveOrder order;
  ArenaSource arena;     // See StateLayout. It may be read only on the writer's thread.
  absl::Duration pause;  // How long training waited for it.
  // Gives a DamageFault if the arena has changed, and an error if it could not be read. Whatever
  // was made from the arena must pass this afterwards, before anybody else sees it.
  std::function<absl::Status()> check;
  ShardService* shards = nullptr;  // Null unless the state is sharded.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SNAPSHOT_H_
