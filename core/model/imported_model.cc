#include "core/model/imported_model.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace lockstep {
namespace {

// An input as the data has it.
struct OfferedInput {
  std::string name;
  Shape sample;
  std::string source;
};

std::vector<OfferedInput> OfferedInputs(const GraphFile& file, const Shape& inputs,
                                        const ModelData* data) {
  std::vector<OfferedInput> offered = {{file.inputs.front().name, SampleOf(inputs), "the input"}};
  if (data == nullptr) {
    for (const GraphFile::Input& input : std::span(file.inputs).subspan(1))
      offered.push_back({input.name, input.spec.shape});
    return offered;
  }
  offered.front().source = data->inputs.source();
  if (!TakesAnyName(file, data->input_name, data->fields)) offered.front().name = data->input_name;
  for (const Field& field : data->fields)
    offered.push_back({field.name, SampleOf(field.column->shape()), field.column->source()});
  return offered;
}

ValueRule RuleOfInput(const GraphFile::Input& input) {
  constexpr double kLargestExact = 1 << 24;
  if (input.spec.dtype == DType::kF32) return {};
  const std::string takes = absl::StrCat("the model's input '", input.name, "' takes ");
  if (input.spec.dtype == DType::kBool) return {DType::kI32, 0, 1, {}, takes + "0 or 1"};
  return {DType::kI32,
          -kLargestExact,
          kLargestExact,
          {},
          takes + "whole numbers of at most 2^24, as its example did"};
}

absl::Status RefuseInputNames(const GraphFile& file, std::span<const OfferedInput> offered) {
  const auto name = [](std::string* out, const auto& input) { *out += input.name; };
  return Invalid("the model takes ", absl::StrJoin(file.inputs, ", ", name), " but the data gives ",
                 offered.size() == 1 ? "one input" : absl::StrJoin(offered, ", ", name),
                 "; name the arrays so, as in inputs: {", file.inputs.front().name,
                 ": a.npy, ...}, or import the model with other inputs");
}

void AddImportedVariables(Model& model, const GraphFile& file, const Patterns& freeze) {
  for (const GraphFile::Tensor& tensor : file.tensors) {
    bool frozen = (tensor.is_parameter && !tensor.requires_grad) || Matches(freeze, tensor.name);
    for (const std::string& alias : tensor.aliases) {
      model.aliases[alias] = tensor.name;
      frozen |= Matches(freeze, alias);
    }
    model.variables.push_back({.name = tensor.name,
                               .spec = tensor.spec,
                               .is_parameter = tensor.is_parameter,
                               .frozen = frozen,
                               .value = model.graph.Input(tensor.spec)});
  }
}

}  // namespace

bool TakesAnyName(const GraphFile& file, std::string_view input_name,
                  std::span<const Field> fields) {
  const auto is_mask = [&](const Field& field) {
    return field.name == kAttentionMask && field.name != file.inputs.front().name;
  };
  return input_name.empty() || (file.inputs.size() == 1 && std::ranges::all_of(fields, is_mask));
}

absl::Status AddImportedModel(Model& model, const GraphFile& file,
                              const LayerContext::Shared& shared, const Shape& inputs,
                              const ModelData* data) {
  Graph& graph = model.graph;
  GraphLowering::Request request = {file, shared, inputs.front()};
  for (const GraphFile::Input& input : file.inputs)
    request.inputs.push_back({.rule = RuleOfInput(input)});

  const std::vector<OfferedInput> offered = OfferedInputs(file, inputs, data);
  std::vector<GraphLowering::Input*> takers;
  for (const OfferedInput& input : offered) {
    const Shape shape = Batched(request.samples, input.sample);
    LS_TRY(CheckShape(shape));
    const auto found = std::ranges::find(file.inputs, input.name, &GraphFile::Input::name);
    if (found == file.inputs.end()) {
      // A model that takes no mask sees the padding of texts, as it does in PyTorch.
      if (takers.empty() || input.name != kAttentionMask) return RefuseInputNames(file, offered);
      takers.push_back(nullptr);
      continue;
    }
    if (Squeezed(input.sample) != Squeezed(found->spec.shape)) {
      return Invalid("the model's input '", input.name, "' is ",
                     FormatSampleShape(found->spec.shape), " but ", input.source, " is ",
                     FormatSampleShape(input.sample),
                     "; change the data, or import the model with examples of that shape");
    }
    GraphLowering::Input& taker = request.inputs[found - file.inputs.begin()];
    taker.value = graph.Input({taker.rule.dtype, shape});
    takers.push_back(&taker);
  }
  for (size_t i = 0; i < file.inputs.size(); ++i) {
    // Texts come without token types if those are all 0.
    if (!request.inputs[i].value && file.inputs[i].name != kTokenTypeIds)
      return RefuseInputNames(file, offered);
  }

  model.draw_position = graph.Input({DType::kI64, {3}});
  AddImportedVariables(model, file, shared.freeze);
  LS_TRY_ASSIGN(const auto* lowering, graph.registry().Find<GraphLowering>(GraphLowering::kName));
  LS_TRY(lowering->lower(request, model));

  model.input_name = offered.front().name;
  model.inputs = *takers.front()->value;
  model.input_rule = takers.front()->rule;
  for (size_t i = 1; i < offered.size(); ++i) {
    const TensorSpec unused = {DType::kI32, Batched(request.samples, offered[i].sample)};
    model.fields.push_back(takers[i] == nullptr
                               ? FieldInput{offered[i].name, graph.Input(unused)}
                               : FieldInput{offered[i].name, *takers[i]->value, takers[i]->rule});
  }
  return absl::OkStatus();
}

}  // namespace lockstep
