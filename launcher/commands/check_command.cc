#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/train/learnability.h"
#include "core/train/memory_estimate.h"
#include "launcher/commands/commands.h"
#include "launcher/system/printable.h"
#include "launcher/system/table.h"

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

void PrintLine(std::string_view label, const auto&... parts) {
  std::cout << absl::StrFormat("%-17s%s\n", label, OneLine(absl::StrCat(parts...)));
}

// Shows how the data files were understood.
void PrintRecord(const DataRecord& record) {
  constexpr size_t kMostListed = 12;
  Strings features;
  features.reserve(record.features.size());
  for (const auto& [name, categories] : record.features) {
    features.push_back(
        categories.empty() ? name : absl::StrCat(name, " (one of ", categories.size(), ")"));
  }
  for (const auto& [label, names] : {std::pair{"Features:", std::span<const std::string>(features)},
                                     {"Classes:", record.class_names}}) {
    if (!names.empty())
      PrintLine(label, FormatCount(std::ssize(names)), ": ", ListFirst(names, kMostListed));
  }
  for (const auto& [label, scale] :
       {std::pair{"Inputs:", &record.normalization}, {"Targets:", &record.target_normalization}}) {
    if (!*scale) continue;
    PrintLine(label, "normalized by mean ", ListFirst((*scale)->mean, kMostListed), " and std ",
              ListFirst((*scale)->std, kMostListed));
  }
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
  const MemoryEstimate memory = EstimateMemory(plan);
  PrintLine("Parameters:", FormatCount(parameters), ", of which ", FormatCount(trained),
            " are trained");
  PrintLine("Samples:", FormatCount(plan.data(Mode::kTraining)->size()), " to train on, ",
            eval != nullptr ? FormatCount(eval->size()) : "none", " to evaluate");
  PrintRecord(plan.data().record);
  PrintLine("Steps:", FormatCount(plan.total_steps()), " (",
            FormatCount(plan.sampler(Mode::kTraining).steps_per_epoch()),
            " an epoch), in batches of ", plan.job().train.batch_size,
            " and micro-batches of up to ", plan.micro_batch_size());
  if (!plan.model().mixes_samples.empty()) {
    PrintLine("Batch norm:", plan.split(Mode::kTraining).is_one_group()
                                 ? "over the whole batch"
                                 : "over each micro-batch, as train.micro_batch_size is set");
  }
  PrintLine("Runs on:", checked.DescribeRanks());
  PrintLine("Memory per rank:", FormatBytes(memory.total()), " (weights ",
            FormatBytes(memory.weights), ", gradients ", FormatBytes(memory.gradients),
            ", optimizer ", FormatBytes(memory.optimizer), ", activations ",
            FormatBytes(memory.activations), ", snapshot ", FormatBytes(memory.snapshot), ")");
  for (const std::string& note : plan.model().notes) PrintLine("Note:", note);
}

}  // namespace

ExitCode CheckCommand(Registry& registry, const JobOptions& job) {
  absl::StatusOr<JobFile> file = LoadJob(registry, job, RunWeights::kIfPresent);
  if (!file.ok()) return PrintSetupError(file.status());
  const auto checked = CheckJob(registry, *std::move(file), job, Mode::kTraining);
  if (!checked.ok()) return PrintSetupError(checked.status());
  if (const absl::Status learns = CheckNewRunCanLearn(*checked->plan); !learns.ok())
    return PrintSetupError(learns);
  PrintLayers(checked->plan->model());
  std::cout << "\n";
  PrintSummary(*checked);
  return ExitCode::kDone;
}

}  // namespace lockstep
