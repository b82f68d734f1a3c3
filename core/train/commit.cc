#include "core/train/commit.h"

#include "core/graph/kernel.h"
#include "core/model/model_spec.h"

namespace lockstep {
namespace {

const TensorSpec kChecksumsSpec = {DType::kI32, {2}};

// Neighbouring variables that one kernel can update: in one bucket, and all decayed or none.
struct Segment {
  int first_variable;
  Location gradient;
  size_t bytes = 0;
  bool decays;
};

std::vector<Segment> FindSegments(const Model& model, const StateLayout& layout,
                                  const Patterns& no_decay) {
  std::vector<Segment> segments;
  for (const int index : layout.trained()) {
    const Variable& variable = model.variables[index];
    const Segment own = {.first_variable = index,
                         .gradient = layout.Gradient(index),
                         .decays = !Matches(no_decay, variable.name)};
    if (segments.empty() || segments.back().gradient.port != own.gradient.port ||
        segments.back().decays != own.decays) {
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

}  // namespace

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

  CommitGraph commit = {Graph(registry), attrs.GetFloat("lr"), state,
                        CanReportChecksums(*def, model, device_kind)};
  Graph& graph = commit.graph;
  const ValueId scalars = graph.Input({DType::kF64, {3}}, Location{kScalarsPort});
  Location report = {kChecksumsPort};
  for (const Segment& segment : FindSegments(model, layout, job.no_decay)) {
    const TensorSpec flat = {DType::kF32, {static_cast<int64_t>(segment.bytes / sizeof(float))}};
    std::vector<ValueId> updated = {graph.Input(flat, layout.Weight(segment.first_variable))};
    std::vector<ValueId> inputs = {updated[0], graph.Input(flat, segment.gradient), scalars};
    for (int kind = 0; kind < std::ssize(state); ++kind) {
      updated.push_back(graph.Input(flat, layout.OptimizerState(kind, segment.first_variable)));
      inputs.push_back(updated.back());
    }
    const Attrs own = segment.decays ? attrs : attrs.With("weight_decay", 0.0);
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
  return commit;
}

}  // namespace lockstep
