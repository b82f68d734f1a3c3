#include "core/train/optimizer.h"

#include "core/graph/autodiff.h"
#include "core/train/patterns.h"

namespace lockstep {
namespace {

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

// By bucket, which takes the fewest kernels, unless the result must not depend on the buckets.
std::vector<ValueId> GradientPieces(Graph& graph, const Job& job, const Model& model,
                                    const StateLayout& layout) {
  std::vector<ValueId> pieces;
  if (job.train.reproducible) {
    for (const int index : layout.trained()) {
      const TensorSpec flat = {DType::kF32, {model.variables[index].spec.elements()}};
      pieces.push_back(graph.Input(flat, layout.Gradient(index)));
    }
    return pieces;
  }
  for (int bucket = 1; bucket < std::ssize(layout.buckets()); ++bucket) {
    pieces.push_back(graph.Input(layout.buckets()[bucket], Location{kFirstBucketPort + bucket}));
  }
  return pieces;
}

absl::Status AddNorm(Graph& graph, const Job& job, const Model& model, const StateLayout& layout) {
  LS_TRY_ASSIGN(const SumOps* ops, graph.registry().Find<SumOps>(SumOps::kName));
  std::optional<ValueId> total;
  for (const ValueId gradient : GradientPieces(graph, job, model, layout)) {
    LS_TRY_ASSIGN(ValueId sum, graph.Apply(ops->sum_squares, {gradient}));
    if (total) {
      LS_TRY_ASSIGN(sum, graph.Apply(ops->add, {*total, sum}));
    }
    total = sum;
  }
  graph.Store(*total, {kScalarsPort});
  return absl::OkStatus();
}

// Adds a node whose outputs replace the inputs `updated`.
absl::Status AddInPlace(Graph& graph, const std::string& op, const Attrs& attrs,
                        std::vector<ValueId> inputs, const std::vector<ValueId>& updated) {
  LS_TRY_ASSIGN(const auto outputs, graph.AddNode(op, std::move(inputs), attrs));
  CHECK_EQ(outputs.size(), updated.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    graph.Store(outputs[i], *graph.value(updated[i]).binding);
  }
  return absl::OkStatus();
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

absl::StatusOr<CommitGraphs> BuildCommitGraphs(const Job& job, const Model& model,
                                               const StateLayout& layout) {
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

  CommitGraphs graphs = {Graph(registry), Graph(registry), attrs.GetFloat("lr"), state};
  LS_TRY(AddNorm(graphs.norm, job, model, layout));
  Graph& graph = graphs.commit;
  const ValueId scalars = graph.Input({DType::kF64, {3}}, Location{kScalarsPort});
  for (const Segment& segment : FindSegments(model, layout, job.no_decay)) {
    const TensorSpec flat = {DType::kF32, {static_cast<int64_t>(segment.bytes / sizeof(float))}};
    std::vector<ValueId> updated = {graph.Input(flat, layout.Weight(segment.first_variable))};
    std::vector<ValueId> inputs = {updated[0], graph.Input(flat, segment.gradient), scalars};
    for (int kind = 0; kind < std::ssize(state); ++kind) {
      updated.push_back(graph.Input(flat, layout.OptimizerState(kind, segment.first_variable)));
      inputs.push_back(updated.back());
    }
    LS_TRY(AddInPlace(graph, def->op, segment.decays ? attrs : attrs.With("weight_decay", 0.0),
                      inputs, updated));
  }
  LS_TRY(AddStateUpdates(graph, model, layout));
  return graphs;
}

}  // namespace lockstep
