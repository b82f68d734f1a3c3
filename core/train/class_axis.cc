#include "core/train/class_axis.h"

#include "core/model/layer.h"
#include "core/state/seal.h"
#include "core/state/weights_file.h"

namespace lockstep {
namespace {

Shape OutputOfSample(const Model& model) {
  return SampleOf(VisibleShape(model.graph, {model.output, model.output_is_channels_last}));
}

bool LeavesAxisOpen(const Job& job, const Model& model) {
  return job.loss.type == "cross_entropy" && !job.loss.attrs.Has(kClassAxis) &&
         OutputOfSample(model).size() > 1;
}

// Gives the axis that the loss takes when the job names none.
absl::StatusOr<int64_t> InferClassAxis(const Job& job, const Column& targets, const Model& model) {
  const Shape output = OutputOfSample(model);
  const Shape positions = SampleOf(targets.shape());
  if (positions != Shape(output.begin() + 1, output.end())) return -1;
  if (positions != Shape(output.begin(), output.end() - 1)) return 1;
  const bool is_image = model.output_is_channels_last && output.size() == 3;
  if (!is_image && !job.model.graph_file) return -1;
  return At(job.loss.origin,
            Invalid(targets.source(), " has a class for each position of the model's output ",
                    FormatSampleShape(output), ", whose classes could be on either axis; set ",
                    "loss.class_axis to 1 for PyTorch's order, or to -1 if they come last"));
}

}  // namespace

absl::Status CheckClassAxis(const Job& job, const Column& targets, const Model& model, Mode mode) {
  const bool is_of_run = job.start.steps > 0 || job.data.resumes ||
                         (mode == Mode::kEvaluation && !job.data.record.empty());
  if ((is_of_run && !job.model.graph_file) || !LeavesAxisOpen(job, model)) return absl::OkStatus();
  return InferClassAxis(job, targets, model).status();
}

absl::StatusOr<int64_t> FindClassAxis(const Job& job, const Model& model) {
  if (!LeavesAxisOpen(job, model))
    return job.loss.attrs.Has(kClassAxis) ? job.loss.attrs.GetInt(kClassAxis) : -1;
  if (const auto file = WeightsFile::Map(job.model.weights);
      file.ok() && file->metadata.contains(kWeightsSeal)) {
    return file->metadata.contains(kClassAxis) ? 1 : -1;
  }
  InputFiles files;
  LS_TRY_ASSIGN(const JobData data,
                At("the training data tells which axis has the classes, unless you set "
                   "loss.class_axis",
                   JobData::Open(job.data, job.seed, /*trains=*/true, files)));
  return InferClassAxis(job, *data.train.value().targets, model);
}

}  // namespace lockstep
