#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "launcher/commands.h"
#include "launcher/table.h"

namespace lockstep {
namespace {

void PrintLayers(const Model& model) {
  const Shape input = SampleOf(model.graph.spec(model.inputs).shape);
  std::vector<Strings> rows = {{"layer", "type", "output", "parameters"},
                               {"input", "", FormatSampleShape(input), ""}};
  for (const LayerSummary& layer : model.layers) {
    rows.push_back({layer.name, layer.type, FormatSampleShape(layer.output),
                    layer.parameters > 0 ? FormatCount(layer.parameters) : ""});
  }
  PrintTable(std::cout, rows, 3);
}

void PrintSummary(const CheckedJob& checked) {
  const JobPlan& plan = *checked.plan;
  int64_t parameters = 0;
  int64_t trained = 0;
  for (const Variable& variable : plan.model().variables) {
    if (variable.is_parameter) parameters += variable.spec.elements();
    if (variable.gradient) trained += variable.spec.elements();
  }
  const Dataset* eval = plan.data(Mode::kEvaluation);
  const MemoryEstimate memory = plan.EstimateMemory();
  const auto line = [](std::string_view label, const auto&... parts) {
    std::cout << absl::StrFormat("%-17s%s\n", label, absl::StrCat(parts...));
  };
  line("Parameters:", FormatCount(parameters), ", of which ", FormatCount(trained), " are trained");
  line("Samples:", FormatCount(plan.data(Mode::kTraining)->size()), " to train on, ",
       eval != nullptr ? FormatCount(eval->size()) : "none", " to evaluate");
  line("Steps:", FormatCount(plan.total_steps()), " (",
       FormatCount(plan.sampler(Mode::kTraining).steps_per_epoch()), " an epoch), in batches of ",
       plan.job().train.batch_size, " and micro-batches of up to ", plan.micro_batch_size());
  line("Runs on:", checked.DescribeRanks());
  line("Memory per rank:", FormatBytes(memory.total()), " (weights ", FormatBytes(memory.weights),
       ", gradients ", FormatBytes(memory.gradients), ", optimizer ", FormatBytes(memory.optimizer),
       ", activations ", FormatBytes(memory.activations), ", snapshot ",
       FormatBytes(memory.snapshot), ")");
  for (const std::string& note : plan.model().notes) line("Note:", note);
}

}  // namespace

ExitCode CheckCommand(Registry& registry, const JobOptions& job) {
  absl::StatusOr<JobFile> file = LoadJob(registry, job, RunWeights::kIfPresent);
  if (!file.ok()) return Refuse(file.status());
  const auto checked = CheckJob(registry, *std::move(file), job, Mode::kTraining);
  if (!checked.ok()) return Refuse(checked.status());
  PrintLayers(checked->plan->model());
  std::cout << "\n";
  PrintSummary(*checked);
  return ExitCode::kDone;
}

}  // namespace lockstep
