// Measures one coordinator with many real clients in a second process, each with a connection of
// its own.
//
//   coordinator_scale [CLIENTS [QUIET_SECONDS]]

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <filesystem>
#include <iostream>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/cluster/rpc/coordinator.h"
#include "core/cluster/rpc/coordinator_client.h"

namespace lockstep {
namespace {

constexpr const char* kToken = "every call is signed";
constexpr int kBarriers = 10;
constexpr absl::Duration kTimeout = absl::Minutes(1);

int64_t CountEntries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// A phase lasts from when all clients may begin it until the last has finished it.
void RunClients(const std::string& address, int clients, absl::Duration quiet) {
  std::vector<absl::Time> marks;
  std::barrier next_phase(clients, [&]() noexcept { marks.push_back(absl::Now()); });
  const auto run = [&](int local_rank) {
    next_phase.arrive_and_wait();
    const auto client = CoordinatorClient::Connect(
        address, {{"bench", local_rank}, getpid(), "cpu"}, {.access = {kToken}});
    const absl::StatusOr<Group> group = client->Join(absl::OkStatus(), kTimeout);
    CHECK_OK(group.status());
    const auto meet = [&] {
      const auto values = group->rendezvous->Exchange("bench", absl::StrCat(local_rank), kTimeout);
      CHECK_OK(values.status());
      CHECK_EQ(values->back(), absl::StrCat(clients - 1));
    };
    for (int i = 0; i < kBarriers; ++i) {
      next_phase.arrive_and_wait();
      meet();
    }
    next_phase.arrive_and_wait();
    absl::SleepFor(quiet);
    meet();  // This barrier fails if any client has been evicted.
    next_phase.arrive_and_wait();
  };
  std::vector<std::jthread> threads;
  threads.reserve(clients);
  for (int local_rank = 0; local_rank < clients; ++local_rank)
    threads.emplace_back(run, local_rank);
  threads.clear();

  std::array<double, kBarriers + 1> seconds{};
  for (size_t i = 0; i < seconds.size(); ++i)
    seconds[i] = absl::ToDoubleSeconds(marks[i + 1] - marks[i]);
  std::sort(seconds.begin() + 1, seconds.end());
  std::cout << absl::StrFormat(
      "%d clients joined in %.2f s\nA barrier takes %.2f s (median of %d; at most %.2f)\n", clients,
      seconds.front(), seconds[1 + kBarriers / 2], kBarriers, seconds.back());
}

int Main(int clients, absl::Duration quiet) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  std::array<int, 2> pipe_ends{};
  PCHECK(pipe(pipe_ends.data()) == 0);
  const pid_t child = fork();  // The fork must come before gRPC starts threads.
  PCHECK(child >= 0);
  if (child == 0) {
    close(pipe_ends[1]);
    std::array<char, 64> address{};
    PCHECK(read(pipe_ends[0], address.data(), address.size() - 1) > 0);
    RunClients(address.data(), clients, quiet);
    return 0;
  }
  const auto coordinator = Coordinator::Start({.ranks = clients, .stall_timeout = quiet + kTimeout},
                                              {.access = {kToken}});
  CHECK_OK(coordinator.status());
  const std::string& address = (*coordinator)->address();
  PCHECK(write(pipe_ends[1], address.data(), address.size()) > 0);

  int status = 0;
  int64_t threads = 0;
  int64_t descriptors = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    threads = std::max(threads, CountEntries("/proc/self/task"));
    descriptors = std::max(descriptors, CountEntries("/proc/self/fd"));
    absl::SleepFor(absl::Milliseconds(250));
  }
  if (status != 0) return 1;
  std::cout << absl::StrFormat(
      "No eviction, with %s of heartbeats alone\nThe coordinator had at most %d threads and %d "
      "descriptors\n",
      absl::FormatDuration(quiet), threads, descriptors);
  return 0;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Main(argc > 1 ? std::stoi(argv[1]) : 1024,
                        absl::Seconds(argc > 2 ? std::stoi(argv[2]) : 60));
}
