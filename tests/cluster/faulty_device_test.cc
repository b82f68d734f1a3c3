// The only device of one machine computes wrongly.

#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

class FaultyDevice : public Hosts {
 protected:
  void SetUp() override { Build(Network::kLoopback); }

  // Host b has rank 2, whose fault is found by the first audit from step 13 on.
  void ExpectOnlyTheOthersToReportAResult(int audit_every_steps) {
    const std::string arguments = "--set train.eval_every_steps=5";
    const std::string command =
        absl::StrCat("train job.yaml --nodes 2 --drill wrong-compute:rank=2,step=13 ", arguments,
                     " --set checks.audit_every_steps=", audit_every_steps);
    const auto healthy = Start("a", command);
    const Result faulty = Start("b", command)->Wait();
    EXPECT_EQ(faulty.code, 0) << faulty.err;
    EXPECT_EQ(faulty.out, "The job has finished, and another machine has saved its model\n");
    EXPECT_THAT(healthy->Wait().out, HasSubstr("Final evaluation"));
    EXPECT_THAT(Faults(), ElementsAre("bad_compute roll_back [2]"));
    ExpectUnbroken(arguments);
  }
};

TEST_F(FaultyDevice, ItsMachineDoesNotCallAnEarlierEvaluationFinal) {
  ExpectOnlyTheOthersToReportAResult(10);
}

TEST_F(FaultyDevice, ItsMachineDoesNotReportALastEvaluationThatWasRolledBack) {
  ExpectOnlyTheOthersToReportAResult(100);
}

}  // namespace
}  // namespace lockstep::test
