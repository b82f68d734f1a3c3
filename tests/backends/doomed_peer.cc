// A rank in a process of its own, for tests to kill or freeze. It all-reduces until it cannot.
//
//   doomed_peer ADDRESS LOCAL_RANK COMMUNICATOR COUNT

#include "tests/backends/subject.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

int main(int argc, char** argv) {
  using namespace lockstep::test;  // NOLINT(google-build-using-namespace)
  CHECK_EQ(argc, 5);
  const int64_t count = std::stoll(argv[4]);
  const std::string_view name = argv[3];
  const auto device = name.starts_with("staged_") ? OpenSim(WithSim({}), 0)
                                                  : OpenDeviceUnderTest({std::stoi(argv[2])});
  const Joined joined = JoinAs(argv[1], std::stoi(argv[2]));
  const Subject communicator(name, *joined.group.rendezvous, *device);
  const lockstep::Buffer buffer = Must(communicator->Allocate(count * sizeof(float)));
  while (communicator->AllReduce(buffer.data(), count, lockstep::DType::kF32).ok()) {
  }
}
