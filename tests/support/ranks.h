// Ranks as threads, with or without a real coordinator.

#ifndef LOCKSTEP_TESTS_SUPPORT_RANKS_H_
#define LOCKSTEP_TESTS_SUPPORT_RANKS_H_

#include <functional>
#include <memory>
#include <string>

#include "core/cluster/rpc/coordinator.h"
#include "core/cluster/rpc/coordinator_client.h"
#include "core/collective/communicator.h"
#include "tests/sim/sim.h"
#include "tests/support/testing.h"

namespace lockstep::test {

struct Joined {
  std::unique_ptr<CoordinatorClient> client;
  Group group;
};

// Joins as worker `slot`, which becomes that rank.
Joined JoinAs(const std::string& address, int slot);

// The built-ins and the simulated accelerator.
Registry WithSim(const SimOptions& options);
std::unique_ptr<Device> OpenSim(const Registry& registry, int rank);

std::unique_ptr<Communicator> Connect(const std::string& name, Rendezvous& group, Device& device,
                                      const Registry& registry = Builtins());

// Runs `body` as workers [0, count) of `coordinator`. If one throws, the test and the group fail.
void RunWorkers(Coordinator& coordinator, int count, const std::function<void(Rendezvous&)>& body);

// The same for a whole group with no coordinator.
void RunRanks(int ranks, const std::function<void(Rendezvous&)>& body);

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_SUPPORT_RANKS_H_
