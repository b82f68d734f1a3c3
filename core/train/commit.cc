#include "core/train/commit.h"

#include <algorithm>
#include <cstring>

#include "core/graph/kernel.h"
#include "core/model/model_spec.h"
#include "core/train/parameter_groups.h"

namespace lockstep {
namespace {

const TensorSpec kChecksumsSpec = {DType::kI32, {2}};

// The average moves by a step of this optimizer. With the weights as its gradient, `maximize` and
// a weight decay of 1, that step is average -= lr * (average - weights).
constexpr std::string_view kAveragingOptimizer = "sgd";

// Neighbouring variables that one kernel can update: in one bucket and one group, and all decayed
// or none.
struct Segment {
  Range bytes;  // In each array.
  Location gradient;
  bool decays;
  int group;  // See AssignGroups.
};

std::vector<Segment> FindSegments(const Model& model, const StateLayout& layout,
                                  const Patterns& no_decay, std::span<const int> groups) {
  std::vector<Segment> segments;
  for (const int index : layout.trained()) {
    const Variable& variable = model.variables[index];
    const Segment own = {.bytes = layout.InArray(index),
                         .gradient = layout.Gradient(index),
                         .decays = !Matches(no_decay, variable.name),
                         .group = groups[index]};
    if (segments.empty() || segments.back().gradient.port != own.gradient.port ||
        segments.back().decays != own.decays || segments.back().group != own.group) {
      segments.push_back(own);
    }
    segments.back().bytes.end = own.bytes.end;
  }
  return segments;
}

// Bytes of each array that this rank updates, and that lie together in its memory.
struct Stretch {
  // Gives where byte `at` of the arrays lies in this rank's memory, counted from each array's
  // start.
  size_t OffsetOf(int64_t at) const { return offset + (at - bytes.begin); }
  Location PlaceOf(int array, int64_t at) const { return {port, starts[array] + OffsetOf(at)}; }

  Range bytes;
  int port;
  std::vector<size_t> starts;  // Of the arrays, in the port.
  size_t offset = 0;
};

std::vector<Stretch> FindStretches(const StateLayout& layout, int arrays, const ShardSet* shards) {
  std::vector<size_t> starts(arrays);
  if (shards == nullptr) {
    for (int array = 0; array < arrays; ++array) starts[array] = layout.ArrayOffset(array);
    return {{{0, static_cast<int64_t>(layout.trained_bytes())}, kStatePort, starts}};
  }
  std::vector<Stretch> stretches;
  const ShardMap& map = shards->map();
  for (const int shard : shards->shards()) {
    for (int array = 0; array < arrays; ++array)
      starts[array] = shards->OffsetOf(shard) + array * map.ArrayBytes(shard);
    for (int bucket = 0; bucket < std::ssize(layout.buckets()); ++bucket) {
      if (const Range slice = map.SliceInArray(bucket, shard); slice.size() > 0)
        stretches.push_back({slice, kShardsPort, starts, map.OffsetInShard(bucket, shard)});
    }
  }
  return stretches;
}

// Adds a node whose outputs replace the inputs `updated`. If there is a `report`, the node has one
// more output, which goes there.
absl::Status AddInPlace(Graph& graph, const std::string& op, const Attrs& attrs,
                        std::vector<ValueId> inputs, const std::vector<ValueId>& updated,
                        std::optional<Location> report = std::nullopt) {
  LS_TRY_ASSIGN(auto outputs, graph.AddNode(op, std::move(inputs), attrs));
  if (report) {
    if (graph.spec(outputs.back()) != kChecksumsSpec)
      return Invalid("the op ", op, " must give its two checksums last, as int32");
    graph.Store(outputs.back(), *report);
    outputs.pop_back();
  }
  if (graph.SpecsOf(outputs) != graph.SpecsOf(updated)) {
    return Invalid("the op ", op,
                   " updates tensors in place, so it must give one output for each, ",
                   "of the same type and shape");
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    graph.Store(outputs[i], *graph.value(updated[i]).binding);
  }
  return absl::OkStatus();
}

bool UpdatesTrainedVariable(const Model& model) {
  return std::ranges::any_of(model.updates, [&](const StateUpdate& update) {
    return std::ranges::any_of(
        update.variables, [&](int index) { return model.variables[index].gradient.has_value(); });
  });
}

// An optimizer's checksums would not cover what a state update then writes to a trained variable.
bool CanReportChecksums(const OptimizerDef& def, const Model& model, std::string_view device_kind) {
  return !UpdatesTrainedVariable(model) &&
         model.graph.registry().Find<KernelDef>(KernelName(def.checksumming_op, device_kind)).ok();
}

absl::Status AddStateUpdates(Graph& graph, const Model& model, const StateLayout& layout) {
  for (int i = 0; i < std::ssize(model.updates); ++i) {
    const StateUpdate& update = model.updates[i];
    std::vector<ValueId> inputs = {
        graph.Input(model.graph.spec(update.statistics), layout.Statistics(i))};
    for (const int variable : update.variables) {
      inputs.push_back(graph.Input(model.variables[variable].spec, layout.Weight(variable)));
    }
    LS_TRY(AddInPlace(graph, update.op, update.attrs, inputs, {inputs.begin() + 1, inputs.end()}));
  }
  return absl::OkStatus();
}

ValueId ScalarsInput(Graph& graph, size_t index) {
  return graph.Input({DType::kF64, {3}},
                     Location{kScalarsPort, index * CommitGraph::kScalarsStride});
}

TensorSpec FlatFloats(size_t bytes) {
  return {DType::kF32, {static_cast<int64_t>(bytes / sizeof(float))}};
}

// Adds an optimizer's node for the stretch's bytes from `at` on. It moves `report` past its
// checksums.
absl::Status AddOptimizer(CommitGraph& commit, const OptimizerDef& def, const Attrs& attrs,
                          const Stretch& stretch, int64_t at, std::vector<ValueId> inputs,
                          const std::vector<ValueId>& updated, Location& report) {
  if (!commit.reports_checksums)
    return AddInPlace(commit.graph, def.op, attrs, std::move(inputs), updated);
  const auto first = static_cast<int64_t>(stretch.OffsetOf(at) / sizeof(float));
  LS_TRY(AddInPlace(commit.graph, def.checksumming_op, attrs.With("first", first),
                    std::move(inputs), updated, report));
  report.offset += kChecksumsSpec.bytes();
  return absl::OkStatus();
}

// It reads the weights that the earlier nodes have left in the arena.
absl::Status AddAveraging(CommitGraph& commit, const OptimizerDef& def, const Model& model,
                          const StateLayout& layout, std::span<const Stretch> stretches,
                          Location report) {
  Graph& graph = commit.graph;
  LS_TRY_ASSIGN(const Attrs attrs,
                CompleteAttrs(def.params, {{"weight_decay", 1.0}, {"maximize", true}}));
  const ValueId scalars = ScalarsInput(graph, commit.group_lrs.size() + 1);
  const auto inputs_at = [&](Location average, Location weights, size_t bytes) {
    return std::vector{graph.Input(FlatFloats(bytes), average),
                       graph.Input(FlatFloats(bytes), weights), scalars};
  };
  for (const Stretch& stretch : stretches) {
    const int64_t at = stretch.bytes.begin;
    const auto inputs = inputs_at(stretch.PlaceOf(layout.result_array(), at),
                                  stretch.PlaceOf(0, at), stretch.bytes.size());
    LS_TRY(AddOptimizer(commit, def, attrs, stretch, at, inputs, {inputs[0]}, report));
  }
  // Buffers lie in the order of the variables, and only counters come between them.
  std::vector<std::pair<int, size_t>> runs;
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    if (!layout.IsAveraged(i) || model.variables[i].gradient) continue;
    if (runs.empty() ||
        layout.Weight(runs.back().first).offset + runs.back().second != layout.Weight(i).offset) {
      runs.emplace_back(i, 0);
    }
    runs.back().second += AlignUp(model.variables[i].spec.bytes());
  }
  for (const auto& [first, bytes] : runs) {
    const auto inputs = inputs_at(layout.ResultWeight(first), layout.Weight(first), bytes);
    LS_TRY(AddInPlace(graph, def.op, attrs, inputs, {inputs[0]}));
  }
  return absl::OkStatus();
}

// The share of the way to the weights that the average goes in its update number `n`. As in
// PyTorch's AveragedModel, the first update is a copy.
double AverageRate(const AverageSpec& spec, double n) {
  if (n == 1) return 1;
  return 1 - (spec.warms_up ? std::min(spec.decay, n / (n + 9)) : spec.decay);
}

}  // namespace

void CommitGraph::WriteScalars(const Job& job, int64_t step, int64_t run_steps,
                               const StepScalars& own, char* out) const {
  const auto write = [&](const StepScalars& scalars) {
    std::memcpy(std::exchange(out, out + kScalarsStride), &scalars, sizeof(scalars));
  };
  write(own);
  for (const double group_lr : group_lrs)
    write({job.schedule.RateAt(step, group_lr, run_steps), own.gradient_scale, own.step});
  write({job.train.ema ? AverageRate(*job.train.ema, own.step) : 0, 1, own.step});
}

absl::StatusOr<CommitGraph> BuildCommitGraph(const Job& job, const Model& model,
                                             const StateLayout& layout,
                                             std::string_view device_kind, const ShardSet* shards) {
  if (layout.is_sharded() && UpdatesTrainedVariable(model)) {
    return At(job.train.origin, Invalid("a layer changes a trained tensor beside the optimizer, so "
                                        "the state cannot be sharded; set train.shard: false"));
  }
  const Registry& registry = model.graph.registry();
  const std::string& origin = job.optimizer.origin;
  LS_TRY_ASSIGN(const auto* def, At(origin, registry.Find<OptimizerDef>(job.optimizer.type)));
  LS_TRY_ASSIGN(const Attrs attrs, At(origin, CompleteAttrs(def->params, job.optimizer.attrs)));
  LS_TRY_ASSIGN(const Strings state, At(origin, def->state(attrs)));
  Strings names;
  for (const Variable& variable : model.variables) {
    if (variable.is_parameter) names.push_back(variable.name);
  }
  LS_TRY(CheckAllMatch(job.no_decay, "no_decay", names));

  LS_TRY_ASSIGN(const std::vector<int> groups, AssignGroups(job.parameter_groups, model));
  const OptimizerDef* averaging = def;
  if (layout.has_average()) {
    LS_TRY_ASSIGN(averaging, registry.Find<OptimizerDef>(kAveragingOptimizer));
  }

  CommitGraph commit = {Graph(registry), attrs.GetFloat("lr"), state,
                        CanReportChecksums(*def, model, device_kind) &&
                            CanReportChecksums(*averaging, model, device_kind)};
  Graph& graph = commit.graph;
  std::vector<Attrs> group_attrs = {attrs};
  for (const ParameterGroup& group : job.parameter_groups) {
    commit.group_lrs.push_back(group.lr.value_or(commit.lr));
    Attrs& own = group_attrs.emplace_back(attrs.With("lr", commit.group_lrs.back()));
    if (group.weight_decay) own.Set("weight_decay", *group.weight_decay);
  }
  Location report = {kChecksumsPort};
  const std::vector<Stretch> stretches =
      FindStretches(layout, layout.OptimizerArray(static_cast<int>(state.size())), shards);
  for (const Segment& segment : FindSegments(model, layout, job.no_decay, groups)) {
    Attrs own = group_attrs[segment.group];
    if (!segment.decays) own.Set("weight_decay", 0.0);
    for (const Stretch& stretch : stretches) {
      const Range bytes = segment.bytes.Within(stretch.bytes);
      if (bytes.size() == 0) continue;
      const TensorSpec flat = FlatFloats(bytes.size());
      const Location gradient = {segment.gradient.port,
                                 segment.gradient.offset + (bytes.begin - segment.bytes.begin)};
      std::vector<ValueId> updated = {graph.Input(flat, stretch.PlaceOf(0, bytes.begin))};
      std::vector<ValueId> inputs = {updated[0], graph.Input(flat, gradient),
                                     ScalarsInput(graph, segment.group)};
      for (int kind = 0; kind < std::ssize(state); ++kind) {
        updated.push_back(
            graph.Input(flat, stretch.PlaceOf(layout.OptimizerArray(kind), bytes.begin)));
        inputs.push_back(updated.back());
      }
      LS_TRY(AddOptimizer(commit, *def, own, stretch, bytes.begin, inputs, updated, report));
    }
  }
  LS_TRY(AddStateUpdates(graph, model, layout));
  if (layout.has_average())
    LS_TRY(AddAveraging(commit, *averaging, model, layout, stretches, report));
  return commit;
}

}  // namespace lockstep
