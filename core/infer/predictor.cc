#include "core/infer/predictor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/model/layer.h"

namespace lockstep {
namespace {

constexpr int kOutputPort = kBatchPort + 1;

// `values` is [N, ..., C], and `shape` is [N, C, ...].
std::vector<float> ToChannelsFirst(const std::vector<float>& values, const Shape& shape) {
  const int64_t channels = shape[1];
  const int64_t pixels = NumElements({shape.begin() + 2, shape.end()});
  std::vector<float> moved(values.size());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t sample = i / (channels * pixels);
    moved[(sample * channels + i % channels) * pixels + i / channels % pixels] = values[i];
  }
  return moved;
}

// `model` is built for one sample. Kernels rely on whole numbers being in range.
absl::Status CheckFields(const Model& model, int64_t samples, std::span<const void* const> fields) {
  if (fields.size() != model.fields.size()) {
    return Invalid("the model takes ", model.fields.size() + 1, " inputs, but was given ",
                   fields.size() + 1);
  }
  for (size_t i = 0; i < fields.size(); ++i) {
    const FieldInput& field = model.fields[i];
    const TensorSpec& spec = model.graph.spec(field.value);
    if (!field.rule || spec.dtype != DType::kI32) continue;
    for (const int32_t value :
         std::span(static_cast<const int32_t*>(fields[i]), samples * spec.elements())) {
      if (!field.rule->Allows(value))
        return Invalid("the input '", field.name, "' holds ", value, ": ", field.rule->explanation);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Predictor>> Predictor::Create(const Registry& registry,
                                                             const Job& job,
                                                             const LoadedModel::Options& options) {
  LS_TRY_ASSIGN(std::shared_ptr<LoadedModel> loaded, LoadedModel::Create(registry, job, options));
  return std::make_unique<Predictor>(std::move(loaded));
}

absl::Status Predictor::Prepare(const Shape& shape) {
  LS_TRY(loaded_->stream().Synchronize());
  prepared_.reset();
  LS_TRY_ASSIGN(Model model, loaded_->Build(shape));
  Graph& graph = model.graph;
  graph.Store(model.output, {kOutputPort});

  Device& device = loaded_->device();
  Prepared prepared = {shape, VisibleShape(graph, {model.output, model.output_is_channels_last}),
                       model.output_is_channels_last, InputOffsets(model)};
  LS_TRY_ASSIGN(prepared.program, loaded_->Compile(model));
  LS_TRY_ASSIGN(prepared.inputs, Region::OnDevice(device, prepared.offsets.back()));
  LS_TRY_ASSIGN(prepared.output, Region::OnDevice(device, graph.spec(model.output).bytes()));
  LS_TRY_ASSIGN(prepared.workspace, device.Allocate(prepared.program.workspace_bytes()));
  prepared_ = std::move(prepared);
  return absl::OkStatus();
}

absl::StatusOr<Predictor::Output> Predictor::Run(const Shape& shape, const void* inputs,
                                                 std::span<const void* const> fields) {
  LS_TRY(CheckFields(model(), shape.front(), fields));
  if (model().input_rule.dtype == DType::kI32) {
    LS_TRY(loaded_->CheckIds(std::span(static_cast<const int32_t*>(inputs), NumElements(shape))));
  }
  if (!prepared_ || prepared_->shape != shape) LS_TRY(Prepare(shape));
  Prepared& prepared = *prepared_;
  Stream& stream = loaded_->stream();
  std::vector<char> batch(prepared.inputs.size());  // The batch's DrawPosition stays zero.
  std::memcpy(&batch[prepared.offsets.front()], inputs,
              NumElements(shape) * SizeOf(model().input_rule.dtype));
  for (size_t i = 0; i < fields.size(); ++i) {
    std::memcpy(&batch[prepared.offsets[i + 1]], fields[i],
                shape.front() * model().graph.spec(model().fields[i].value).bytes());
  }
  LS_TRY(Upload(stream, prepared.inputs, batch.data()));
  std::array<Region*, kFirstBucketPort> ports = {};
  ports[kFrozenPort] = &loaded_->weights();
  ports[kBatchPort] = &prepared.inputs;
  ports[kOutputPort] = &prepared.output;
  LS_TRY(prepared.program.Run(stream, prepared.workspace, ports));

  Output output = {prepared.output_shape, std::vector<float>(NumElements(prepared.output_shape))};
  LS_TRY(Download(stream, output.values.data(), prepared.output));
  LS_TRY(CheckOutputIsFinite(output.values));
  if (prepared.is_channels_last) output.values = ToChannelsFirst(output.values, output.shape);
  return output;
}

}  // namespace lockstep
