#include "tests/support/ranks.h"

#include <unistd.h>

#include <thread>

#include "core/collective/ladder.h"
#include "lockstep/thread_group.h"

namespace lockstep::test {

Joined JoinAs(const std::string& address, int slot) {
  Joined joined = {CoordinatorClient::Connect(address, {{"test", slot}, getpid(), "cpu"})};
  joined.group = Must(joined.client->Join(absl::OkStatus(), absl::Minutes(1)));
  return joined;
}

Registry WithSim(const SimOptions& options) {
  Registry registry = Builtins();
  Must(RegisterSim(registry, options));
  return registry;
}

std::unique_ptr<Device> OpenSim(const Registry& registry, int rank) {
  return Must(Must(registry.Find<DeviceDef>("sim"))->open({rank}));
}

std::unique_ptr<Communicator> Connect(const std::string& name, Rendezvous& group, Device& device,
                                      const Registry& registry) {
  return Must(ConnectCommunicator(registry, name, group, device));
}

void RunWorkers(Coordinator& coordinator, int count, const std::function<void(Rendezvous&)>& body) {
  NoteRanks(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int slot = 0; slot < count; ++slot) {
    threads.emplace_back([&, slot] {
      try {
        body(*JoinAs(coordinator.address(), slot).group.rendezvous);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << slot << ": " << error.what();
        coordinator.NoteExit({{"test", slot}}, "threw", /*would_repeat=*/true);
      }
    });
  }
}

void RunRanks(int ranks, const std::function<void(Rendezvous&)>& body) {
  NoteRanks(ranks);
  EXPECT_OK(RunThreadGroup(ranks, [&](Rendezvous& group) {
    body(group);
    return absl::OkStatus();
  }));
}

}  // namespace lockstep::test
