// A plugin whose communicators make the mistakes that hang other trainers: one rank calls something
// that the others do not. Others make one rank crash.

#include <iostream>
#include <stdexcept>
#include <thread>

#include "core/plugin/plugin.h"
#include "tests/sim/forwarding_communicator.h"

namespace lockstep::test {
namespace {

// Rank 1 gets its first sum of gradients wrong. With "error", every rank's fifth sum fails.
class OddOneOut : public ForwardingCommunicator {
 public:
  OddOneOut(std::unique_ptr<Communicator> inner, std::string mistake)
      : ForwardingCommunicator(std::move(inner)), mistake_(std::move(mistake)) {}

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    if (mistake_ == "error" && dtype == DType::kF32 && ++sums_ == 5)
      return absl::InternalError("the fifth sum fails");
    if (rank() == 1 && dtype == DType::kF32) {
      if (mistake_ == "collective") return Broadcast(data, count, 0);
      if (mistake_ == "dtype") dtype = DType::kI32;
      if (mistake_ == "count") --count;
      CHECK(mistake_ != "check") << "a broken invariant";
      if (mistake_ == "exception")
        std::thread([] { throw std::runtime_error("nobody catches this"); }).join();
      if (mistake_ == "words") {
        std::cerr << "Check failed: only words\n";
        std::abort();
      }
    }
    LS_TRY(ForwardingCommunicator::AllReduce(data, count, dtype));
    if (rank() == 1 && dtype == DType::kF32 && mistake_ == "sum") *static_cast<float*>(data) *= 2;
    return absl::OkStatus();
  }

 private:
  std::string mistake_;
  int sums_ = 0;
};

absl::Status AddMistakes(Registry& registry) {
  LS_TRY_ASSIGN(const CommunicatorDef* host, registry.Find<CommunicatorDef>("host"));
  for (const std::string mistake :
       {"count", "dtype", "collective", "sum", "barrier", "check", "exception", "words", "error"}) {
    const auto connect = [=](Rendezvous& group, Device& device,
                             LinkTap* tap) -> absl::StatusOr<std::unique_ptr<Communicator>> {
      if (mistake == "barrier" && group.rank() == 0)
        LS_TRY(group.Exchange("rank 0 only", "", kSetupTimeout).status());
      LS_TRY_ASSIGN(auto inner, host->connect(group, device, tap));
      return std::make_unique<OddOneOut>(std::move(inner), mistake);
    };
    registry.Add("odd_" + mistake, CommunicatorDef{-1, connect});
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::test

LOCKSTEP_PLUGIN(registry) { return lockstep::test::AddMistakes(registry); }
