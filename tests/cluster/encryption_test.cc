// What crosses the network between machines.

#include <fcntl.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>

#include <thread>

#include "absl/strings/match.h"
#include "core/base/file.h"
#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

class Capture : public Hosts {
 protected:
  void SetUp() override { Build(Network::kNamespaces); }

  // Returns every packet that host b sends or receives during `work`.
  std::string PacketsOfB(const std::function<void()>& work) const {
    const Process resident(On("b", {"sleep", "1h"}));
    const std::string process = absl::StrCat("/proc/", resident.pid());
    WaitUntil([&] { return ReadText(process + "/comm") == "sleep\n"; });
    Fd tap;
    std::thread([&] {
      if (setns(Must(OpenForReading(process + "/ns/net")).get(), CLONE_NEWNET) == 0)
        tap = Fd(socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, htons(ETH_P_ALL)));
    }).join();
    const int room = 1 << 28;
    EXPECT_EQ(setsockopt(tap.get(), SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof(room)), 0);
    work();
    std::string packets;
    std::vector<char> packet(1 << 17);
    for (ssize_t size = 0; (size = read(tap.get(), packet.data(), packet.size())) > 0;)
      packets.append(packet.data(), size);
    tpacket_stats counts{};
    socklen_t length = sizeof(counts);
    EXPECT_EQ(getsockopt(tap.get(), SOL_PACKET, PACKET_STATISTICS, &counts, &length), 0);
    EXPECT_EQ(counts.tp_drops, 0);
    return packets;
  }

  struct Sightings {
    int weights;
    bool settings;
  };

  // Host a resumes a run, so it must send the saved weights to host b, which has none.
  Sightings WatchResumedJob(const std::string& flags) const {
    Train(1, "--set train.steps=3");
    const Array known = ParseArrays(ReadText("run/model.safetensors")).at("head.weight");
    const std::string packets = PacketsOfB([&] {
      Job job;
      for (const char* host : {"a", "b"})
        job[host] = Start(host, "train job.yaml --resume --nodes 2" + flags);
      ExpectAllExit(job, 0);
    });
    ExpectUnbroken("");
    EXPECT_GT(packets.size(), 50'000);
    EXPECT_FALSE(absl::StrContains(packets, kToken));
    const std::vector<float> values(known.values.begin(), known.values.end());
    int pairs = 0;
    for (size_t i = 0; i + 1 < values.size(); ++i) {
      const std::string_view pair(reinterpret_cast<const char*>(&values[i]), 2 * sizeof(float));
      pairs += absl::StrContains(packets, pair) ? 1 : 0;
    }
    return {pairs, absl::StrContains(packets, "optimizer.lr")};
  }
};

TEST_F(Capture, HoldsNoWeightsAndNoSettingsWithNothingSetUp) {
  SetVariable("LOCKSTEP_TOKEN", std::nullopt);
  const Sightings seen = WatchResumedJob("");
  EXPECT_EQ(seen.weights, 0);
  EXPECT_FALSE(seen.settings);
}

TEST_F(Capture, HoldsNoWeightsAndNoSettingsWithATokenOverTcp) {
  const Sightings seen = WatchResumedJob(" --set cluster.communicator=tcp");
  EXPECT_EQ(seen.weights, 0);
  EXPECT_FALSE(seen.settings);
}

TEST_F(Capture, HoldsBothWithInsecure) {
  const Sightings seen = WatchResumedJob(" --insecure");
  EXPECT_GT(seen.weights, 200);  // Of 224. A few may lie across two packets.
  EXPECT_TRUE(seen.settings);
}

// The parameter is the byte of a TLS record: 3 is in its length, and 9 in its contents.
class FlippedBit : public Hosts, public testing::WithParamInterface<int> {
 protected:
  void SetUp() override { Build(Network::kLoopback); }
};

TEST_P(FlippedBit, OnTheWireIsABadLinkThatIsRepaired) {
  // LD_PRELOAD splits at spaces.
  std::filesystem::copy_file(start_folder_ / "tests/cluster/flipped_bit.so", "flip.so");
  SetVariable("LD_PRELOAD", "./flip.so");
  SetVariable("FLIPPED_BYTE", absl::StrCat(GetParam()));
  Job job;
  for (const char* host : {"a", "b"})
    job[host] = Start(host, absl::StrCat("train job.yaml --nodes 2 -n 1", kEndless));
  SetVariable("LD_PRELOAD", std::nullopt);
  AwaitGroup(0, 2);
  WriteText("flip-a-bit", "");
  AwaitGroup(1, 2);
  Stop(job);
  EXPECT_THAT(Faults(), ElementsAre(testing::StartsWith("bad_link redo")));
  const std::string length = absl::StrCat(" --set train.steps=", LastStep() + 3);
  ResumeToEnd(1, length);
  ExpectUnbroken(length);
}

INSTANTIATE_TEST_SUITE_P(InByte, FlippedBit, testing::Values(3, 9));

}  // namespace
}  // namespace lockstep::test
