// Walks a graph file's pass, from its inputs to its output.

#include "ops/imported/imported.h"

#include <algorithm>

#include "ops/imported/lowering.h"

namespace lockstep {
namespace imported {
namespace {

// What no weights can change about a value: the range of the function that gave it.
OutputLimits LimitsOf(const GraphFile& file, const GraphFile::Pass& pass, int64_t value) {
  static const std::map<std::string, Bounds> kRanges = {
      {"relu", kNonNegative}, {"sigmoid", kZeroToOne}, {"softmax", kZeroToOne}, {"tanh", {-1, 1}}};
  while (value >= file.first_node()) {
    const GraphFile::Node& node = pass.nodes[value - file.first_node()];
    const std::string name = node.op == "map" ? node.attrs.GetString("function") : node.op;
    if (kRanges.contains(name)) return {kRanges.at(name), "the model's last " + name};
    if (name != "reshape" && name != "permute" && name != "slice") break;
    value = node.inputs.front();
  }
  return {};
}

}  // namespace

const GraphFile::Pass& Lowering::pass() const {
  const GraphFile& file = request_.file;
  return request_.shared.mode == Mode::kTraining ? file.training : file.evaluation;
}

absl::Status Lowering::Run() {
  LS_TRY(AddLeaves());
  for (const GraphFile::Node& node : pass().nodes) {
    const std::string place = node.module.empty() ? "" : absl::StrCat(" in '", node.module, "'");
    LS_TRY(At(absl::StrCat("the graph's ", node.op, place), AddNode(node)));
    Summarize(node);
  }
  return SetOutput();
}

absl::Status Lowering::AddLeaves() {
  const GraphFile& file = request_.file;
  const auto add = [&](ValueId value, const Shape& shape, bool batched) -> Tensor& {
    return tensors_.emplace_back(value, DenseView(shape, RowMajor(shape.size())), batched);
  };
  for (size_t i = 0; i < file.inputs.size(); ++i) {
    const Shape shape = Batched(1, file.inputs[i].spec.shape);
    std::optional<ValueId> value = request_.inputs[i].value;
    if (!value) {
      LS_TRY_ASSIGN(const Tensor zero, Number(0));
      tensors_.push_back(zero.Viewed(*Expanded(zero.view, shape)));
      continue;
    }
    if (graph().spec(*value).dtype == DType::kI32) {
      LS_TRY_ASSIGN(value, FromIndices(graph(), *value));
    }
    add(*value, shape, /*batched=*/true);
  }
  for (const Variable& variable : model_.variables)
    add(variable.value, variable.spec.shape, /*batched=*/false);
  is_summarized_.resize(model_.variables.size());
  for (const auto& [shape, values] : file.constants) {
    LS_TRY_ASSIGN(const ValueId value, Constant(graph(), {NumElements(shape)}, values));
    Tensor& constant = add(value, shape, /*batched=*/false);
    if (values.size() == 1) constant.number = values.front();
  }
  return absl::OkStatus();
}

absl::Status Lowering::AddNode(const GraphFile::Node& node) {
  LS_TRY_ASSIGN(const FileOp* op, graph().registry().Find<FileOp>(node.op));
  if (node.inputs.size() < op->least_inputs || node.inputs.size() > op->most_inputs)
    return Invalid("it cannot take ", node.inputs.size(), " operands");
  node_ = &node;
  layer_.name = node.module.empty() ? node.op : node.module;
  LS_TRY_ASSIGN(layer_.attrs, CompleteAttrs(op->params, node.attrs));
  inputs_.clear();
  for (const int64_t input : node.inputs) inputs_.push_back(tensors_[input]);
  LS_TRY_ASSIGN(Tensor result, op->lower(*this));
  if (result.shape() != node.shape)
    return Invalid("it gives ", FormatShape(result.shape()), ", not ", FormatShape(node.shape));
  tensors_.push_back(std::move(result));
  return absl::OkStatus();
}

// The summary has a row for each module that is the first to use some parameters.
void Lowering::Summarize(const GraphFile::Node& node) {
  int64_t parameters = 0;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Variable* variable = VariableAt(i);
    if (variable == nullptr || !variable->is_parameter) continue;
    const auto index = variable - model_.variables.data();
    if (!is_summarized_[index]) parameters += variable->spec.elements();
    is_summarized_[index] = true;
  }
  if (parameters == 0) return;
  std::vector<LayerSummary>& rows = model_.layers;
  if (rows.empty() || rows.back().name != layer_.name) rows.push_back({layer_.name});
  const bool has_batch_axis = tensors_.back().batched && !node.shape.empty() && node.shape[0] == 1;
  rows.back().type = node.op == "map" ? node.attrs.GetString("function") : node.op;
  rows.back().output = has_batch_axis ? SampleOf(node.shape) : node.shape;
  rows.back().parameters += parameters;
}

absl::Status Lowering::SetOutput() {
  Tensor output = tensors_[pass().output];
  if (output.rank() == 0 || output.shape().front() != 1)
    return Invalid("the graph's output does not start with the batch");
  if (output.rank() == 1) output.view = *Reshaped(output.view, {1, 1});
  AxisOrder order = RowMajor(output.rank());
  if (output.rank() > 2 && OrderOf(output.view) == ChannelsLast(output.rank())) {
    order = ChannelsLast(output.rank());
    model_.output_is_channels_last = true;
  }
  LS_TRY_ASSIGN(const ValueId dense, Dense(output, order, /*batched=*/true));
  if (graph().value(graph().value(dense).storage).producer < 0)
    return Invalid("the graph computes nothing: its output is an input or a weight");
  model_.output =
      graph().View(dense, Batched(request_.samples, SampleOf(Permuted(output.shape(), order))));
  model_.output_limits = LimitsOf(request_.file, pass(), pass().output);
  if (!output.batched)
    model_.output_limits.ignores_input = "the model's output does not depend on its inputs";
  if (model_.layers.empty() || model_.layers.back().output != SampleOf(output.shape()))
    model_.layers.push_back({"output", "output", SampleOf(output.shape())});
  return absl::OkStatus();
}

}  // namespace imported

void RegisterGraphLowering(Registry& registry) {
  registry.Add(GraphLowering::kName,
               GraphLowering{[](GraphLowering::Request& request, Model& model) {
                 return imported::Lowering(request, model).Run();
               }});
  imported::RegisterViews(registry);
  imported::RegisterArithmetic(registry);
  imported::RegisterProducts(registry);
  imported::RegisterNorms(registry);
  imported::RegisterImages(registry);
}

}  // namespace lockstep
