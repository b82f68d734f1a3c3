#ifndef LOCKSTEP_TESTS_SUPPORT_GRAPH_RUNNER_H_
#define LOCKSTEP_TESTS_SUPPORT_GRAPH_RUNNER_H_

#include <map>
#include <memory>
#include <vector>

#include "core/graph/program.h"
#include "tests/support/testing.h"

namespace lockstep::test {

std::unique_ptr<Device> OpenCpu(int threads = 1);
std::unique_ptr<Device> OpenDeviceUnderTest(const DeviceOptions& options = {});

// Runs a graph and gives the values `outputs`. The workspace and the outputs start as NaN, so a
// kernel that reads or leaves unwritten memory shows. An output that is a key of `in_place` is
// stored over that input.
std::vector<Array> RunGraphOn(Device& device, Graph graph, const std::map<ValueId, Array>& inputs,
                              const std::vector<ValueId>& outputs,
                              const std::map<ValueId, ValueId>& in_place = {});

// On the device under test.
std::vector<Array> RunGraph(Graph graph, const std::map<ValueId, Array>& inputs,
                            const std::vector<ValueId>& outputs, int threads = 1,
                            const std::map<ValueId, ValueId>& in_place = {});

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_SUPPORT_GRAPH_RUNNER_H_
