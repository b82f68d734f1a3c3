#include "tests/support/graph_runner.h"

#include <algorithm>
#include <deque>

namespace lockstep::test {
namespace {

constexpr char kPoison = '\xff';
constexpr size_t kGuardBytes = 128;

// Poisoned, with a guard after the end that nothing may write.
Region GuardedRegion(Device& device, size_t bytes) {
  const Buffer buffer = Must(device.Allocate(bytes + kGuardBytes));
  std::fill_n(buffer.data(), buffer.size(), kPoison);
  return Must(Region::Over(device, buffer.Slice(0, bytes)));
}

}  // namespace

std::unique_ptr<Device> OpenCpu(int threads) {
  return Must(Must(Builtins().Find<DeviceDef>("cpu"))->open({.threads = threads}));
}

std::vector<Array> RunGraph(Graph graph, const std::map<ValueId, Array>& inputs,
                            const std::vector<ValueId>& outputs, int threads,
                            const std::map<ValueId, ValueId>& in_place) {
  const auto device = OpenCpu(threads);
  std::deque<Region> regions;
  std::vector<Region*> ports;
  const auto add_port = [&](size_t bytes) {
    ports.push_back(&regions.emplace_back(GuardedRegion(*device, bytes)));
    return Location{static_cast<int>(ports.size()) - 1};
  };
  for (const auto& [id, array] : inputs) {
    CHECK_EQ(std::ssize(array.values), graph.spec(id).elements());
    graph.Bind(id, add_port(graph.spec(id).bytes()));
    std::ranges::copy(array.ToBytes(graph.spec(id).dtype), ports.back()->data());
  }
  for (const ValueId id : outputs) {
    graph.Store(id, in_place.contains(id) ? *graph.value(in_place.at(id)).binding
                                          : add_port(graph.spec(id).bytes()));
  }
  Program program = Must(Program::Compile(graph, *device));
  regions.push_back(GuardedRegion(*device, program.workspace_bytes()));
  Must(program.Run(*Must(device->NewStream("test")), regions.back().buffer(), ports));

  for (const Region& region : regions) {
    EXPECT_EQ(std::string_view(region.data() + region.size(), kGuardBytes),
              std::string(kGuardBytes, kPoison))
        << "a kernel wrote past the end of a tensor";
  }
  std::vector<Array> results;
  for (const auto& [id, location] : graph.results()) {
    results.push_back(Array::From({graph.spec(id), ports[location.port]->data()}));
  }
  return results;
}

}  // namespace lockstep::test
