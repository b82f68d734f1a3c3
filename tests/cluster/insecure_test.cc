#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

// On loopback a job needs no token anyway.
class Insecure : public Hosts {
 protected:
  void SetUp() override { Build(Network::kNamespaces); }
};

TEST_F(Insecure, HostsWithNoTokenTrainTogetherOnlyIfToldTo) {
  SetVariable("LOCKSTEP_TOKEN", std::nullopt);
  RunAll("train job.yaml --insecure");
  EXPECT_EQ(WorkerPids().size(), 4);
  ExpectUnbroken("");
}

}  // namespace
}  // namespace lockstep::test
