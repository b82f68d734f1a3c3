#include "backends/cuda/device/peer_paths.h"

#include <array>
#include <cstring>

#include "absl/strings/str_split.h"
#include "backends/cuda/kernels/layout.h"
#include "core/base/arithmetic.h"
#include "core/base/resources.h"
#include "core/collective/link_pattern.h"
#include "core/device/region.h"

namespace lockstep::cuda {
namespace {

// One way of writing to a peer. Drivers treat small and large copies differently, so both are
// tried.
struct Trial {
  const char* means;
  bool by_kernel;
  int64_t first_word;
  int64_t words;
};
constexpr int64_t kLarge = 1 << 18;
constexpr std::array<Trial, 3> kTrials = {{{"by a peer copy", false, 0, kLarge},
                                           {"by a small peer copy", false, kLarge, 3},
                                           {"by a kernel's stores", true, kLarge + 64, kLarge}}};
constexpr int64_t kWordsPerSender = 2 * kLarge + 64;

// Each rank has an inbox with room for every sender.
class PeerTrials {
 public:
  PeerTrials(Gpu& gpu, Rendezvous& rendezvous)
      : gpu_(gpu), rendezvous_(rendezvous), self_(rendezvous.rank()) {}

  absl::StatusOr<BadArrivals> Run() {
    LS_TRY_ASSIGN(stream_, gpu_.NewStream("peer paths"));
    LS_TRY_ASSIGN(outbox_, Region::OnDevice(gpu_, kWordsPerSender * sizeof(uint32_t)));
    // CUDA shares memory with other processes in whole blocks of this size.
    constexpr size_t kSharedBlock = 2 << 20;
    LS_TRY_ASSIGN(Region inbox, Region::OnDevice(gpu_, AlignUp(rendezvous_.size() * outbox_.size(),
                                                               kSharedBlock)));
    std::vector<uint32_t> words(inbox.size() / sizeof(uint32_t), kLinkSentinel);
    LS_TRY(Upload(*stream_, inbox, words.data()));

    LS_TRY_ASSIGN(const auto addresses,
                  rendezvous_.Exchange("peer inboxes", AddressOf(inbox), kSetupTimeout));
    std::string sent;  // For each rank, 'y' if there is a path to it, and 'n' if not.
    for (int to = 0; to < rendezvous_.size(); ++to) {
      LS_TRY_ASSIGN(const bool has_path, Send(to, addresses[to]));
      sent += has_path ? 'y' : 'n';
    }
    LS_TRY_ASSIGN(const auto sent_by, rendezvous_.Exchange("peer paths", sent, kSetupTimeout));

    LS_TRY(Download(*stream_, words.data(), inbox));
    BadArrivals findings;
    for (int from = 0; from < rendezvous_.size(); ++from) {
      if (sent_by[from].at(self_) == 'n') continue;
      for (const Trial& trial : kTrials) {
        const std::string what = DescribeArrival(
            std::span(words).subspan(from * kWordsPerSender + trial.first_word, trial.words),
            [&](size_t i) { return LinkPattern(0, from, self_, trial.first_word + i); });
        if (!what.empty()) findings.emplace(from, absl::StrCat(trial.means, " ", what));
      }
    }
    return findings;
  }

 private:
  // Returns three lines: the machine, the bus id and the IPC handle. The result is empty if the
  // memory cannot be shared.
  std::string AddressOf(const Region& inbox) const {
    cudaIpcMemHandle_t handle;
    if (!Check(cudaIpcGetMemHandle(&handle, inbox.data()), "").ok()) return "";
    return absl::StrCat(MachineId(), "\n", gpu_.info().bus_id, "\n",
                        std::string_view(handle.reserved, sizeof(handle.reserved)));
  }

  // A GPU that is hidden from this process counts as reachable, since NCCL uses paths to those too.
  bool MayReach(const std::string& bus_id) const {
    int peer = 0;
    int can_access = 0;
    if (!Check(cudaDeviceGetByPCIBusId(&peer, bus_id.c_str()), "").ok()) return true;
    return Check(cudaDeviceCanAccessPeer(&can_access, gpu_.ordinal(), peer), "").ok() &&
           can_access != 0;
  }

  // Writes the test pattern to rank `to`. Returns false if there is no path to it.
  absl::StatusOr<bool> Send(int to, const std::string& address) {
    const std::vector<std::string> lines = absl::StrSplit(address, absl::MaxSplits('\n', 2));
    if (lines[0] != MachineId() || lines.at(1) == gpu_.info().bus_id) return false;
    cudaIpcMemHandle_t handle;
    CHECK_EQ(lines.at(2).size(), sizeof(handle));
    std::memcpy(&handle, lines[2].data(), sizeof(handle));
    void* inbox = nullptr;
    if (!MayReach(lines[1]) ||
        !Check(cudaIpcOpenMemHandle(&inbox, handle, cudaIpcMemLazyEnablePeerAccess), "").ok())
      return false;
    absl::Status status = Write(to, static_cast<float*>(inbox) + self_ * kWordsPerSender);
    status.Update(Check(cudaIpcCloseMemHandle(inbox), "cudaIpcCloseMemHandle"));
    LS_TRY(At(absl::StrCat("writing to the GPU at ", lines[1]), status));
    return true;
  }

  // The pattern can travel as floats, because loads and stores keep any float's bits.
  absl::Status Write(int to, float* target) {
    std::vector<uint32_t> words(kWordsPerSender);
    for (size_t i = 0; i < words.size(); ++i) words[i] = LinkPattern(0, self_, to, i);
    LS_TRY(Upload(*stream_, outbox_, words.data()));
    for (const auto& [means, by_kernel, first, count] : kTrials) {
      const float* source = outbox_.buffer().as<float>() + first;
      LS_TRY(
          by_kernel
              ? Check(LaunchPacks(Native(*stream_), count, 1, Cast{source, target + first}), means)
              : stream_->Copy(target + first, source, count * sizeof(float)));
    }
    return stream_->Synchronize();
  }

  Gpu& gpu_;
  Rendezvous& rendezvous_;
  const int self_;
  std::unique_ptr<Stream> stream_;
  Region outbox_;
};

}  // namespace

absl::StatusOr<BadArrivals> TryPeerPaths(Gpu& gpu, Rendezvous& rendezvous) {
  return PeerTrials(gpu, rendezvous).Run();
}

}  // namespace lockstep::cuda
