#include "core/train/commit.h"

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
  int first_variable;
  Location gradient;
  size_t bytes = 0;
  bool decays;
  int group;  // See AssignGroups.
};

std::vector<Segment> FindSegments(const Model& model, const StateLayout& layout,
                                  const Patterns& no_decay, std::span<const int> groups) {
  std::vector<Segment> segments;
  for (const int index : layout.trained()) {
    const Variable& variable = model.variables[index];
    const Segment own = {.first_variable = index,
                         .gradient = layout.Gradient(index),
                         .decays = !Matches(no_decay, variable.name),
                         .group = groups[index]};
    if (segments.empty() || segments.back().gradient.port != own.gradient.port ||
        segments.back().decays != own.decays || segments.back().group != own.group) {
      segments.push_back(own);
    }
    segments.back().bytes += AlignUp(variable.spec.bytes());
  }
  return segments;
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

// An optimizer's checksums would not cover what a state update then writes to a trained variable.
bool CanReportChecksums(const OptimizerDef& def, const Model& model, std::string_view device_kind) {
  for (const StateUpdate& update : model.updates) {
    for (const int variable : update.variables) {
      if (model.variables[variable].gradient) return false;
    }
  }
  return model.graph.registry().Find<KernelDef>(KernelName(def.checksumming_op, device_kind)).ok();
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

// It reads the weights that the earlier nodes have left in the arena.
absl::Status AddAveraging(CommitGraph& commit, const OptimizerDef& def, const Model& model,
                          const StateLayout& layout, Location report) {
  Graph& graph = commit.graph;
  LS_TRY_ASSIGN(const Attrs attrs,
                CompleteAttrs(def.params, {{"weight_decay", 1.0}, {"maximize", true}}));
  const ValueId scalars = ScalarsInput(graph, commit.group_lrs.size() + 1);
  const auto move = [&](int first, size_t bytes, bool reports) {
    const ValueId average = graph.Input(FlatFloats(bytes), layout.ResultWeight(first));
    const std::vector inputs = {average, graph.Input(FlatFloats(bytes), layout.Weight(first)),
                                scalars};
    return reports ? AddInPlace(graph, def.checksumming_op, attrs.With("first", int64_t{0}), inputs,
                                {average}, report)
                   : AddInPlace(graph, def.op, attrs, inputs, {average});
  };
  LS_TRY(move(layout.trained().front(), layout.trained_bytes(), commit.reports_checksums));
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
  for (const auto& [first, bytes] : runs) LS_TRY(move(first, bytes, /*reports=*/false));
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
                                             std::string_view device_kind) {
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
  if (layout.average_bytes() > 0) {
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
  for (const Segment& segment : FindSegments(model, layout, job.no_decay, groups)) {
    const TensorSpec flat = FlatFloats(segment.bytes);
    std::vector<ValueId> updated = {graph.Input(flat, layout.Weight(segment.first_variable))};
    std::vector<ValueId> inputs = {updated[0], graph.Input(flat, segment.gradient),
                                   ScalarsInput(graph, segment.group)};
    for (int kind = 0; kind < std::ssize(state); ++kind) {
      updated.push_back(graph.Input(flat, layout.OptimizerState(kind, segment.first_variable)));
      inputs.push_back(updated.back());
    }
    Attrs own = group_attrs[segment.group];
    if (!segment.decays) own.Set("weight_decay", 0.0);
    if (commit.reports_checksums) {
      const size_t first = layout.Weight(segment.first_variable).offset / sizeof(float);
      LS_TRY(AddInPlace(graph, def->checksumming_op, own.With("first", static_cast<int64_t>(first)),
                        inputs, updated, report));
      report.offset += kChecksumsSpec.bytes();
    } else {
      LS_TRY(AddInPlace(graph, def->op, own, inputs, updated));
    }
  }
  LS_TRY(AddStateUpdates(graph, model, layout));
  if (layout.average_bytes() > 0) LS_TRY(AddAveraging(commit, *averaging, model, layout, report));
  return commit;
}

}  // namespace lockstep
