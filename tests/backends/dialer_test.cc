#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>

#include "core/base/file.h"
#include "tests/backends/subject.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

namespace lockstep::test {
namespace {

// Connects to each port that this process listens on, but for `except`.
std::vector<Fd> ConnectToOwnListeners(const std::string& except) {
  std::vector<sockaddr_in> addresses;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t flag_size = sizeof(listens);
    sockaddr_in address{};
    socklen_t size = sizeof(address);
    getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_size);
    getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size);
    if (listens == 0 || except.ends_with(absl::StrCat(":", ntohs(address.sin_port)))) continue;
    EXPECT_EQ(ntohl(address.sin_addr.s_addr), INADDR_LOOPBACK);
    addresses.push_back(address);
  }
  std::vector<Fd> sockets;
  for (const sockaddr_in& address : addresses) {
    const Fd& client = sockets.emplace_back(socket(AF_INET, SOCK_STREAM, 0));
    EXPECT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
              0);
  }
  return sockets;
}

// Runs `hook` before an exchange, when this rank is listening but its peers do not yet know where.
class HookedRendezvous : public ForwardingRendezvous {
 public:
  HookedRendezvous(Rendezvous& inner, std::function<void()> hook)
      : ForwardingRendezvous(inner), hook_(std::move(hook)) {}

  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                    absl::Duration timeout) override {
    LS_TRY(ForwardingRendezvous::Exchange("all listen", "", timeout).status());
    if (rank() == 0 && name == "tcp addresses") hook_();
    return ForwardingRendezvous::Exchange(name, value, timeout);
  }

 private:
  std::function<void()> hook_;
};

// A rank that sees the other ranks' addresses, but not their keys, which come first.
class Eavesdropper : public ForwardingRendezvous {
 public:
  using ForwardingRendezvous::ForwardingRendezvous;

  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                    absl::Duration timeout) override {
    LS_TRY_ASSIGN(Strings values, ForwardingRendezvous::Exchange(name, value, timeout));
    if (name.ends_with(" addresses")) values[0][0] ^= 1;
    return values;
  }
};

TEST(Dialer, EndsWhoseKeysDifferNeverConnect) {
  for (const char* communicator : {"tcp", "host"}) {
    // Rank 0 listens and rank 1 calls. Each in turn is the one that lacks the key.
    for (const int outsider : {0, 1}) {
      const auto coordinator = Must(Coordinator::Start({.ranks = 2}));
      RunWorkers(*coordinator, 2, [&](Rendezvous& group) {
        const auto device = OpenCpu();
        Eavesdropper eavesdropper(group);
        const absl::Status status =
            ConnectCommunicator(Builtins(), communicator,
                                group.rank() == outsider ? eavesdropper : group, *device)
                .status();
        EXPECT_TRUE(
            FailsWith(status, {group.rank() == 0 ? "gave up" : "cannot connect to rank 0"}));
        if (group.rank() == 1)
          coordinator->NoteExit({{"test", 1}}, "gave up", /*would_repeat=*/true);
      });
    }
  }
}

TEST(Dialer, StrangersWhoConnectFirstDisturbNothing) {
  const auto coordinator = Must(Coordinator::Start({.ranks = 2}));
  std::vector<Fd> silent;
  std::vector<Fd> impostors;
  RunWorkers(*coordinator, 2, [&](Rendezvous& group) {
    HookedRendezvous hooked(group, [&] {
      silent = ConnectToOwnListeners(coordinator->address());
      impostors = ConnectToOwnListeners(coordinator->address());
      const std::array<int64_t, 5> rank_1_unproven = {1};
      for (const Fd& impostor : impostors) {
        send(impostor.get(), &rank_1_unproven, sizeof(rank_1_unproven), 0);
      }
    });
    const auto device = OpenCpu();
    int64_t value = 1 + group.rank();
    Must(Connect("tcp", hooked, *device)->AllReduce(&value, 1, DType::kI64));
    EXPECT_EQ(value, 3);
  });
  EXPECT_EQ(silent.size(), 2);
}

}  // namespace
}  // namespace lockstep::test
