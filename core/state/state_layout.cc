#include "core/state/state_layout.h"

#include <set>

#include "core/graph/autocast.h"

namespace lockstep {
namespace {

// How a value's memory is read under Autocast.
struct Readers {
  bool need_float32 = false;
  bool look_up = false;  // An op widens its numbers into float32 outputs, and does not round them.
};

std::vector<Readers> FindReaders(const Graph& graph) {
  std::vector<Readers> readers(graph.values().size());
  for (const Node& node : graph.nodes()) {
    const Autocast policy = node.def->autocast ? node.def->autocast(node.attrs) : Autocast();
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Readers& of_input = readers[graph.value(node.inputs[i]).storage];
      of_input.need_float32 |= i >= policy.inputs || (!policy.rounds && policy.outputs > 0);
      of_input.look_up |= !policy.rounds;
    }
  }
  return readers;
}

bool ComputesInBf16(const Graph& graph, std::string_view device_kind) {
  return graph.options().precision == Precision::kBf16 &&
         HasBf16Kernels(graph.registry(), device_kind);
}

}  // namespace

StateLayout::StateLayout(const Model& model, size_t bucket_bytes, std::string_view device_kind,
                         bool is_sharded)
    : is_sharded_(is_sharded),
      spans_(model.variables.size()),
      is_frozen_(spans_.size()),
      gradients_(spans_.size()),
      gathered_(spans_.size()) {
  for (const Variable& variable : model.variables) dtypes_.push_back(variable.spec.dtype);
  const auto note = [&](Location place, const TensorSpec& spec, std::string name) {
    const auto first = static_cast<int64_t>(place.offset / SizeOf(spec.dtype));
    tensors_.push_back(
        {place.port - kFirstBucketPort, {first, first + spec.elements()}, std::move(name)});
  };
  note({kFirstBucketPort}, {DType::kF64, {LossTotals::kCount}}, "the loss");
  size_t totals_bytes = sizeof(LossTotals);
  for (const StateUpdate& update : model.updates) {
    statistics_.push_back(AlignUp(totals_bytes));
    totals_bytes = statistics_.back() + model.graph.spec(update.statistics).bytes();
    note({kFirstBucketPort, statistics_.back()}, model.graph.spec(update.statistics),
         "the update of " + model.variables[update.variables.front()].name);
  }
  buckets_.push_back({DType::kF64, {static_cast<int64_t>(totals_bytes / sizeof(double))}});
  static_assert(sizeof(LossTotals) <= kTalliesOffset);
  evaluation_bucket_ = {
      DType::kF64, {int64_t{kTalliesOffset / sizeof(double)} + model.num_tallies * Tally::kCount}};

  // Puts the variable at the end of a part that has `used` bytes so far.
  const auto place = [&](int variable, size_t& used) {
    const size_t bytes =
        AlignUp(model.variables[variable].spec.elements() * SizeOf(dtypes_[variable]));
    spans_[variable] = {static_cast<int64_t>(used), static_cast<int64_t>(used + bytes)};
    used += bytes;
    return bytes;
  };
  const int count = static_cast<int>(model.variables.size());
  for (int variable = count - 1; variable >= 0; --variable) {
    if (!model.variables[variable].gradient) continue;
    if (trained_.empty() || buckets_.back().bytes() >= bucket_bytes) {
      buckets_.push_back({DType::kF32, {0}});
    }
    trained_.push_back(variable);
    gradients_[variable] =
        Location{kFirstBucketPort + static_cast<int>(buckets_.size()) - 1, buckets_.back().bytes()};
    note(Gradient(variable), model.variables[variable].spec,
         "the gradient of " + model.variables[variable].name);
    buckets_.back().shape[0] += place(variable, trained_bytes_) / sizeof(float);
  }
  if (is_sharded) PlaceGathered(model, device_kind);
  std::set<int> updated;
  for (const StateUpdate& update : model.updates)
    updated.insert(update.variables.begin(), update.variables.end());
  for (const int variable : updated) {
    if (!model.variables[variable].gradient) place(variable, buffers_bytes_);
  }

  const bool narrows = ComputesInBf16(model.graph, device_kind);
  const std::vector<Readers> readers = narrows ? FindReaders(model.graph) : std::vector<Readers>();
  for (int index = 0; index < count; ++index) {
    const Variable& variable = model.variables[index];
    if (variable.gradient || updated.contains(index)) continue;
    // A table that training keeps in float32 stays so in evaluation, which then gives its figures.
    if (narrows && variable.spec.dtype == DType::kF32 && !readers[variable.value].need_float32 &&
        (variable.frozen || !readers[variable.value].look_up)) {
      dtypes_[index] = DType::kBF16;
    }
    is_frozen_[index] = true;
    place(index, frozen_bytes_);
  }
}

void StateLayout::PlaceGathered(const Model& model, std::string_view device_kind) {
  const Graph& graph = model.graph;
  std::vector<bool> is_rounded(graph.values().size(), ComputesInBf16(graph, device_kind));
  for (const Node& node : graph.nodes()) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!RoundsInput(graph.registry(), node, i, device_kind))
        is_rounded[graph.value(node.inputs[i]).storage] = false;
    }
  }
  gathered_bytes_.resize(buckets_.size());
  for (const int index : trained_) {
    const Variable& variable = model.variables[index];
    const DType dtype = is_rounded[variable.value] ? DType::kBF16 : DType::kF32;
    size_t& used = gathered_bytes_[BucketOf(index)];
    gathered_[index] = Gathered{{GatheredPort(BucketOf(index)), used}, dtype};
    used += AlignUp(variable.spec.elements() * SizeOf(dtype));
  }
}

Location StateLayout::CopyOf(int variable, int copy) const {
  const size_t offset = spans_[variable].begin;
  if (IsFrozen(variable)) return {kFrozenPort, offset};
  return {kStatePort, (gradients_[variable] ? ArrayOffset(copy) : BuffersOffset(copy)) + offset};
}

void StateLayout::Attach(Model& model, Mode mode) const {
  Graph& graph = model.graph;
  const int64_t samples = graph.spec(model.inputs).shape.front();
  graph.Bind(model.draw_position, {kBatchPort, 0});
  graph.Bind(model.inputs, {kBatchPort, BatchLayout::kInputsOffset});
  const BatchLayout batch = BatchLayoutOf(model);
  graph.Bind(model.targets, {kBatchPort, batch.TargetsOffset(samples)});
  for (size_t i = 0; i < model.fields.size(); ++i)
    graph.Bind(model.fields[i].value, {kBatchPort, batch.FieldOffset(i, samples)});
  graph.Store(model.totals, {kFirstBucketPort, 0});
  if (model.tallies) graph.Store(*model.tallies, {kFirstBucketPort, kTalliesOffset});
  for (int i = 0; i < std::ssize(model.updates); ++i) {
    graph.Store(model.updates[i].statistics, Statistics(i));
  }
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    if (model.variables[i].gradient) graph.Store(*model.variables[i].gradient, Gradient(i));
  }
  BindVariables(model, mode);
}

void StateLayout::BindVariables(Model& model, Mode mode) const {
  std::vector<DType> dtypes;
  for (const Value& value : model.graph.values()) dtypes.push_back(value.spec.dtype);
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    const auto [place, dtype] = gathered_[i].value_or(
        Gathered{mode == Mode::kTraining ? Weight(i) : ResultWeight(i), TypeOf(i)});
    model.graph.Bind(model.variables[i].value, place);
    dtypes[model.variables[i].value] = dtype;
  }
  model.graph.SetTypes(dtypes);
}

BatchLayout BatchLayoutOf(const Model& model) {
  const auto one_sample = [&](ValueId batch) {
    const TensorSpec& spec = model.graph.spec(batch);
    return TensorSpec{spec.dtype, SampleOf(spec.shape)};
  };
  Specs fields;
  for (const FieldInput& field : model.fields) fields.push_back(one_sample(field.value));
  return {one_sample(model.inputs), one_sample(model.targets), fields};
}

}  // namespace lockstep
