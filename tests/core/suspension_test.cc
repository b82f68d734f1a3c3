// Time for which the whole job was suspended, as by Ctrl-Z or a scheduler, ends no timed wait.

#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "absl/time/clock.h"
#include "core/collective/link_check.h"
#include "tests/sim/forwarding_communicator.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

namespace lockstep::test {
namespace {

// Also leaves the other threads time to notice.
void SuspendThisProcess(double seconds) {
  const std::string command =
      absl::StrCat("kill -STOP ", getpid(), "; sleep ", seconds, "; kill -CONT ", getpid());
  ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
  absl::SleepFor(absl::Milliseconds(50));
}

TEST(Suspension, DoesNotFailTheLinkCheck) {
  // It cuts the check short, so that a loaded machine cannot use up the timeout.
  struct Suspending : ForwardingCommunicator {
    using ForwardingCommunicator::ForwardingCommunicator;
    absl::StatusOr<Buffer> Allocate(size_t bytes) override {
      if (rank() == 0) SuspendThisProcess(1.6);
      LS_TRY(ForwardingCommunicator::Allocate(bytes).status());
      return absl::CancelledError("the suspension is over");
    }
    void Abort(const absl::Status& reason) override {
      EXPECT_FALSE(absl::IsDeadlineExceeded(reason)) << reason;
    }
  };
  RunRanks(2, [](Rendezvous& group) {
    const auto device = OpenCpu();
    EXPECT_OK(CheckLinks(std::make_unique<Suspending>(Connect("host", group, *device)), group,
                         *device, absl::Milliseconds(1500))
                  .status());
  });
}

TEST(Suspension, DoesNotFailABarrierOfThreads) {
  RunRanks(2, [](Rendezvous& group) {
    if (group.rank() == 1) {
      absl::SleepFor(absl::Milliseconds(50));  // Rank 0 arrives meanwhile.
      SuspendThisProcess(1.6);
    }
    EXPECT_OK(group.Exchange("barrier", "", absl::Milliseconds(1500)).status());
  });
}

TEST(Suspension, DoesNotEndACallToTheCoordinator) {
  const auto coordinator = Must(Coordinator::Start({.ranks = 2}));
  const auto first = CoordinatorClient::Connect(coordinator->address(), {{"test", 0}, getpid()});
  const std::jthread joining(
      [&] { EXPECT_OK(first->Join(absl::OkStatus(), absl::Milliseconds(1500)).status()); });
  absl::SleepFor(absl::Milliseconds(50));  // The call begins meanwhile.
  SuspendThisProcess(2.6);
  JoinAs(coordinator->address(), 1);
}

}  // namespace
}  // namespace lockstep::test
