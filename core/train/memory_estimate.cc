#include "core/train/memory_estimate.h"

#include <algorithm>
#include <numeric>

#include "core/base/resources.h"
#include "core/data/batch_loader.h"
#include "core/graph/kernel.h"
#include "core/graph/lower.h"
#include "core/graph/memory_plan.h"
#include "core/train/batch_programs.h"
#include "core/train/metrics.h"

namespace lockstep {
namespace {

// About what a rank's communicator keeps for its windows and the link check.
constexpr uint64_t kCollectiveBytes = 2 << 20;
// The pinned buffers through which a device with its own memory reaches that communicator.
constexpr uint64_t kStagingBytes = 6 << 20;

int64_t LargestMicroBatch(const JobPlan& plan, Mode mode) {
  return std::min(plan.split(mode).MicroBatchSize(plan.ranks()),
                  plan.sampler(mode).largest_batch());
}

// Returns the graphs that rank 0 runs in one mode, or only the largest that adds and the largest
// that does not. The ranks report a graph that cannot be built.
std::vector<Graph> GraphsOf(const JobPlan& plan, Mode mode, bool only_largest) {
  if (plan.data(mode) == nullptr) return {};
  const Share share = plan.split(mode).ShareOf(0, plan.ranks());
  std::vector<Graph> graphs;
  if (mode == Mode::kTraining) graphs.push_back(plan.commit().graph);
  const std::set<BatchProgram> programs = BatchProgramsOf(plan.sampler(mode), mode, share);
  for (const BatchProgram& program : programs) {
    const auto is_larger = [&](const BatchProgram& other) {
      return other.adds == program.adds && other.size > program.size;
    };
    if (only_largest && std::ranges::any_of(programs, is_larger)) continue;
    if (absl::StatusOr<Graph> graph = BuildGraph(plan, mode, share.ranks, program); graph.ok())
      graphs.push_back(*std::move(graph));
  }
  return graphs;
}

// A kernel that cannot be prepared is left for the ranks to report.
size_t ScratchBytes(const Graph& graph, const Node& node, Device& device) {
  const Registry& registry = graph.registry();
  if (node.def->is_exchange) return 0;
  const auto def = registry.Find<KernelDef>(KernelName(node.op, device.info().kind));
  if (!def.ok()) return 0;
  const KernelOrError kernel = (*def)->prepare(
      {device, graph.SpecsOf(node.inputs), graph.SpecsOf(node.outputs), node.attrs, &registry});
  return kernel.ok() ? (*kernel)->scratch_bytes() : 0;
}

// All of a rank's programs share one workspace.
void CountWorkspace(const JobPlan& plan, std::string_view device_kind, Device* device,
                    MemoryEstimate& memory) {
  uint64_t workspace = 0;
  std::vector<Graph> sources;
  for (const Mode mode : {Mode::kTraining, Mode::kEvaluation})
    std::ranges::move(GraphsOf(plan, mode, /*only_largest=*/device == nullptr),
                      std::back_inserter(sources));
  for (Graph& source : sources) {
    const Graph graph = Lower(std::move(source), device_kind);
    const MemoryPlan planned = PlanMemory(graph);
    memory.activations = std::max(memory.activations, planned.workspace_bytes);
    if (device == nullptr) continue;
    for (const int node : planned.nodes) {
      workspace = std::max(
          workspace, planned.workspace_bytes + ScratchBytes(graph, graph.nodes()[node], *device));
    }
  }
  memory.scratch = std::max(workspace, memory.activations) - memory.activations;
}

// Training and evaluation have a loader each, and an audit has one more slot. A loader of images
// also has a place for their bytes.
uint64_t CountBatches(const JobPlan& plan) {
  const BatchLayout layout = BatchLayoutOf(plan.model());
  uint64_t bytes = 0;
  for (const Mode mode : {Mode::kTraining, Mode::kEvaluation}) {
    if (plan.data(mode) == nullptr) continue;
    const bool audits =
        mode == Mode::kTraining && plan.max_ranks() > 1 && plan.job().checks.audit_every_steps > 0;
    bytes += (BatchLoader::kSlots + (audits ? 1 : 0)) * layout.Bytes(LargestMicroBatch(plan, mode));
    if (layout.LevelsOf(*plan.data(mode)))
      bytes += layout.AsLevels().Bytes(LargestMicroBatch(plan, mode));
  }
  return bytes;
}

// A micro-batch's scores go to the host, where the AUC keeps them all.
void CountScores(const JobPlan& plan, MemoryEstimate& memory) {
  const std::optional<ScorerOptions> options = ScorerOptionsOf(plan);
  if (!options) return;
  const int64_t samples = plan.data(Mode::kEvaluation)->size();
  const Share share = plan.split(Mode::kEvaluation).ShareOf(0, plan.ranks());
  const uint64_t bytes =
      LargestMicroBatch(plan, Mode::kEvaluation) * options->sample_scores() * sizeof(float);
  memory.batches += bytes;
  memory.buffers += bytes + options->KeptBytes(share.Samples(samples).size(), samples);
}

}  // namespace

MemoryEstimate EstimateMemory(const JobPlan& plan, std::string_view device_kind, Device* device) {
  const StateLayout& layout = plan.layout();
  MemoryEstimate memory = {.weights = layout.weights_bytes(),
                           .optimizer = layout.bytes() - layout.weights_bytes(),
                           .batches = CountBatches(plan)};
  if (layout.is_sharded()) memory = WithShards(memory, layout, plan.ranks());
  memory.buffers = memory.batches;
  CountScores(plan, memory);
  if (plan.max_ranks() > 1) {
    const auto def = plan.model().graph.registry().Find<DeviceDef>(device_kind);
    memory.buffers += kCollectiveBytes + (def.ok() && (*def)->list ? kStagingBytes : 0);
  }
  memory.frozen = layout.frozen_bytes();
  CountWorkspace(plan, device_kind, device, memory);
  if (plan.mode() == Mode::kEvaluation) return memory;
  for (const TensorSpec& bucket : layout.buckets()) memory.gradients += bucket.bytes();
  memory.gradients *= plan.SumSlots(Mode::kTraining);
  memory.snapshot = layout.bytes();
  return memory;
}

uint64_t MemoryEstimate::RoomToDeal() const {
  return shards > 0 ? shards + 2 * std::min<uint64_t>(Mover::kBoxBytes, snapshot) : 0;
}

MemoryEstimate WithShards(MemoryEstimate memory, const StateLayout& layout, int count) {
  const std::span<const size_t> gathered = layout.gathered_bytes();
  memory.weights = std::reduce(gathered.begin(), gathered.end(), layout.mirrored_bytes());
  memory.optimizer = 0;
  memory.shards = ShardMap(layout, std::min(count, kMostShards)).MostBytesOfRank();
  return memory;
}

MemoryRoom MemoryRoom::OfThisMachine(const Inventory& inventory, int ranks) {
  MemoryRoom room = {ranks, AvailableMemory(SystemRoot())};
  for (const uint64_t bytes : inventory.memory_bytes)
    room.devices.push_back(bytes - std::min(kDriverBytes, bytes / 8));
  return room;
}

std::optional<MemoryRoom::Shortage> MemoryRoom::FindShortage(const MemoryEstimate& memory,
                                                             double share) const {
  std::vector<Shortage> demands;
  for (int device = 0; device < std::min<int64_t>(std::ssize(devices), ranks); ++device) {
    const auto sharing = static_cast<int>(EvenShare(ranks, std::ssize(devices), device).size());
    demands.push_back({device, sharing, sharing * memory.OnDevice(), devices[device]});
  }
  demands.push_back({std::nullopt, ranks,
                     devices.empty() ? memory.OnCpus(ranks) : memory.BesideDevices(ranks), host});
  for (const Shortage& demand : demands) {
    if (static_cast<double>(demand.needed) > share * static_cast<double>(demand.available))
      return demand;
  }
  return std::nullopt;
}

}  // namespace lockstep
