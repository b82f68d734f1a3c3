#include "launcher/commands/prediction_inputs.h"

#include <map>

#include "core/base/parallel.h"
#include "core/model/imported_model.h"

namespace lockstep {

absl::StatusOr<PredictionInputs> PredictionInputs::Match(const ModelSpec& spec,
                                                         const Dataset& data) {
  PredictionInputs matched;
  if (!spec.graph_file) {
    matched.sample_ = SampleOf(data.inputs->shape());
    matched.columns_ = {data.inputs};
    return matched;
  }
  const std::vector<GraphFile::Input>& inputs = spec.graph_file->inputs;
  matched.sample_ = inputs.front().spec.shape;
  const bool is_named = !TakesAnyName(*spec.graph_file, data.input_name, data.fields);
  std::map<std::string, std::shared_ptr<const Column>> offered = {
      {is_named ? data.input_name : inputs.front().name, data.inputs}};
  for (const Field& field : data.fields) offered.emplace(field.name, field.column);
  for (const GraphFile::Input& input : inputs) {
    const auto& column = matched.columns_.emplace_back(offered[input.name]);
    if (column == nullptr && input.name == kTokenTypeIds) continue;
    if (column == nullptr) {
      return Invalid("the model takes the input '", input.name, "', which ", data.inputs->source(),
                     " does not give; give the inputs as training did");
    }
    if (Squeezed(SampleOf(column->shape())) == Squeezed(input.spec.shape)) continue;
    return Invalid("the model's input '", input.name, "' is ", FormatSampleShape(input.spec.shape),
                   " but ", column->source(), " is ", FormatSampleShape(SampleOf(column->shape())),
                   "; give the inputs as training did");
  }
  return matched;
}

absl::Status PredictionInputs::Check(const Model& model) const {
  for (size_t i = 0; i < columns_.size(); ++i) {
    if (columns_[i] == nullptr) continue;
    LS_TRY(columns_[i]->Check(i == 0 ? model.input_rule
                                     : model.fields[i - 1].rule.value_or(ValueRule())));
  }
  return absl::OkStatus();
}

absl::StatusOr<Predictor::Output> PredictionInputs::Run(Predictor& predictor, Range samples) const {
  const Model& model = predictor.model();
  std::vector<std::vector<char>> batches(columns_.size());
  std::vector<const void*> starts(columns_.size());
  for (size_t i = 0; i < columns_.size(); ++i) {
    const TensorSpec& one = model.graph.spec(i == 0 ? model.inputs : model.fields[i - 1].value);
    batches[i].resize(samples.size() * one.bytes());
    starts[i] = batches[i].data();
    if (columns_[i] == nullptr) continue;
    LS_TRY(ParallelFor(samples.size(), ThreadsFor(*columns_[i]), [&](int64_t n) {
      return columns_[i]->Read(samples.begin + n, {0, one.elements()}, one.dtype,
                               &batches[i][n * one.bytes()]);
    }));
  }
  return At(
      absl::StrCat("samples ", samples.begin, " to ", samples.end - 1),
      predictor.Run(Batched(samples.size(), sample_), starts[0], std::span(starts).subspan(1)));
}

}  // namespace lockstep
