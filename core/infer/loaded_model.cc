#include "core/infer/loaded_model.h"

#include <algorithm>
#include <cstring>

#include "core/state/mirrored_variables.h"
#include "core/state/stored_weights.h"

namespace lockstep {
namespace {

// Tells for each value's storage whether all its readers widen it.
std::vector<bool> FindWidened(const Graph& graph, const LoadedModel::Widens& widens) {
  std::vector<bool> is_widened(graph.values().size(), true);
  for (const Node& node : graph.nodes()) {
    for (size_t i = 0; i < node.inputs.size(); ++i)
      if (!widens(node, i)) is_widened[graph.value(node.inputs[i]).storage] = false;
  }
  return is_widened;
}

// A float32 file may hold bf16 numbers, as an export does where nothing was trained.
absl::StatusOr<bool> IsExactInBf16(const TensorSource& source) {
  if (source.spec.dtype != DType::kF32) return source.spec.dtype == DType::kBF16;
  const absl::Status status = ForEachPiece(source, [](Range elements, std::string_view bytes) {
    uint32_t all = 0;
    for (int64_t i = 0; i < elements.size(); ++i) {
      uint32_t bits = 0;
      std::memcpy(&bits, &bytes[i * sizeof(bits)], sizeof(bits));
      all |= bits;
    }
    return (all & 0xFFFFU) == 0 ? absl::OkStatus() : absl::CancelledError();
  });
  if (!absl::IsCancelled(status)) LS_TRY(status);
  return status.ok();
}

}  // namespace

absl::StatusOr<std::unique_ptr<LoadedModel>> LoadedModel::Create(const Registry& registry,
                                                                 const Job& job,
                                                                 const Options& options) {
  if (!StoredWeights::AreNamedBy(job.model)) {
    return Invalid("the job names no weights; give a run folder, or set model.weights");
  }
  InputFiles files;
  LS_TRY_ASSIGN(const StoredWeights stored, StoredWeights::Open(registry, job.model, files));
  std::unique_ptr<LoadedModel> self(new LoadedModel(registry, job.model));
  self->trained_ = stored.Shapes();
  LS_TRY_ASSIGN(self->model_,
                BuildForward(registry, job.model, Batched(1, options.sample), self->trained_));
  if (const std::optional<std::string> note = stored.DescribeNewHead(*self->model_)) {
    return At(job.model.origin, Invalid(*note, "; train the model first"));
  }
  LS_TRY(stored.Verify());
  LS_TRY_ASSIGN(const TensorSources weights, stored.Match(*self->model_, job.seed));

  LS_TRY_ASSIGN(const DeviceDef* def, registry.Find<DeviceDef>(options.device));
  LS_TRY_ASSIGN(self->device_, def->open({.threads = options.threads,
                                          .precision = job.train.precision,
                                          .deterministic = true}));
  LS_TRY_ASSIGN(self->stream_, self->device_->NewStream("compute"));
  const Widens widens = self->device_->info().runs_inline ? options.widens : nullptr;
  self->precision_ = widens ? Precision::kFp32 : job.train.precision;
  LS_TRY(self->Load(weights, widens));
  return self;
}

absl::Status LoadedModel::Load(const TensorSources& weights, const Widens& widens) {
  Model held = *model_;
  held.graph.set_options({precision_});
  held.updates.clear();  // None is ever run, so the frozen arena takes every variable.
  if (widens) {
    const std::vector<bool> is_widened = FindWidened(held.graph, widens);
    for (Variable& variable : held.variables) {
      if (!is_widened[variable.value]) continue;
      LS_TRY_ASSIGN(const bool is_exact, IsExactInBf16(weights.at(variable.name)));
      if (is_exact) variable.spec.dtype = DType::kBF16;
    }
  }
  layout_.emplace(held, /*bucket_bytes=*/0, device_->info().kind);
  LS_TRY_ASSIGN(weights_, Region::OnDevice(*device_, layout_->frozen_bytes()));
  return ReadWeights(held, *layout_, weights, kFrozenPort,
                     [&](size_t offset, std::string_view bytes) {
                       return UploadPiece(*stream_, weights_, offset, bytes);
                     });
}

absl::Status LoadedModel::CheckIds(std::span<const int32_t> ids) const {
  const ValueRule& rule = model_->input_rule;
  for (const int32_t id : ids) {
    if (id >= rule.min && id <= rule.max) continue;
    return Invalid("the model has no id ", id, "; its ids are 0 to ",
                   static_cast<int64_t>(rule.max));
  }
  return absl::OkStatus();
}

absl::StatusOr<Model> LoadedModel::Build(const Shape& shape) const {
  LS_TRY_ASSIGN(Model model, BuildForward(registry_, spec_, shape, trained_));
  if (!std::ranges::equal(model.variables, model_->variables, {}, &Variable::spec,
                          &Variable::spec)) {
    return Invalid("the model's weights do not fit inputs of ", FormatSampleShape(SampleOf(shape)));
  }
  model.graph.set_options({precision_});
  model.graph.Bind(model.draw_position, {kBatchPort});
  const std::vector<size_t> offsets = InputOffsets(model);
  model.graph.Bind(model.inputs, {kBatchPort, offsets.front()});
  for (size_t i = 0; i < model.fields.size(); ++i)
    model.graph.Bind(model.fields[i].value, {kBatchPort, offsets[i + 1]});
  return model;
}

absl::StatusOr<Program> LoadedModel::Compile(Model& model) {
  layout_->BindVariables(model);
  return Program::Compile(model.graph, *device_);
}

void LoadedModel::Drain() {
  if (stream_) stream_->Synchronize().IgnoreError();
}

std::vector<size_t> InputOffsets(const Model& model) {
  std::vector<size_t> offsets = {BatchLayout::kInputsOffset};
  const auto add = [&](ValueId value) {
    offsets.push_back(AlignUp(offsets.back() + model.graph.spec(value).bytes()));
  };
  add(model.inputs);
  for (const FieldInput& field : model.fields) add(field.value);
  return offsets;
}

absl::Status CheckOutputIsFinite(std::span<const float> output) {
  if (AreAllFinite(BytesOf(output), DType::kF32)) return absl::OkStatus();
  return absl::OutOfRangeError("the model's output holds NaN or infinity; check its inputs");
}

}  // namespace lockstep
