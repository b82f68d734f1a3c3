#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>

#include "core/base/file.h"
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

// Runs `hook` before an exchange, when this rank listens and its peers do not yet know where.
class HookedRendezvous : public Rendezvous {
 public:
  HookedRendezvous(Rendezvous& inner, std::function<void()> hook)
      : inner_(inner), hook_(std::move(hook)) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  Whereabouts whereabouts() const override { return inner_.whereabouts(); }
  std::string Sign(std::string_view message) const override { return inner_.Sign(message); }
  absl::Status health() const override { return inner_.health(); }
  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                    absl::Duration timeout) override {
    LS_TRY(inner_.Exchange("all listen", "", timeout).status());
    if (rank() == 0) hook_();
    return inner_.Exchange(name, value, timeout);
  }

 private:
  Rendezvous& inner_;
  std::function<void()> hook_;
};

TEST(Dialer, StrangersWhoConnectFirstDisturbNothing) {
  const auto coordinator = Must(Coordinator::Start({.ranks = 2}));
  std::vector<Fd> silent;
  std::vector<Fd> impostors;
  RunWorkers(*coordinator, 2, [&](Rendezvous& group) {
    HookedRendezvous hooked(group, [&] {
      silent = ConnectToOwnListeners(coordinator->address());
      impostors = ConnectToOwnListeners(coordinator->address());
      const std::array<int64_t, 2> wrong_nonce_and_rank_1 = {7, 1};
      for (const Fd& impostor : impostors) {
        send(impostor.get(), &wrong_nonce_and_rank_1, sizeof(wrong_nonce_and_rank_1), 0);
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
