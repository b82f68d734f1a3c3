#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/infer/predictor.h"
#include "core/model/layer.h"
#include "core/train/batch_split.h"
#include "core/train/class_axis.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/prediction_inputs.h"
#include "launcher/commands/prediction_table.h"
#include "launcher/job_file/data_section.h"
#include "launcher/python/tokenizing.h"
#include "launcher/run/names.h"
#include "launcher/run/result.h"
#include "launcher/system/printable.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxBatch = 1024;

struct Prediction {
  JobData data;  // `eval` has the inputs.
  PredictionInputs inputs;
  std::unique_ptr<Predictor> predictor;
  std::optional<PredictionTable> table;
  int64_t batch_size = 1;
};

// The inputs take the place of the evaluation data, and are read as the training data was.
absl::StatusOr<DataSpec> SpecForInputs(DataSpec spec, const JobOptions& job,
                                       const std::string& path) {
  if (spec.train.format == "text" || spec.train.format == "tokens" || spec.train.format == "chat") {
    return Invalid(job.job, " is a language model; use `lockstep generate`");
  }
  if (spec.record.empty()) spec.record = RecordIn(job.job).value_or("");
  DataSource& source = spec.eval.emplace(spec.train);
  source.inputs = source.path = path;
  source.origin = "--inputs";
  source.has_targets = false;
  source.max_samples.reset();
  LetDataUsePython(spec);
  // The training file's title says nothing about this file's, so only a --set skips lines here.
  const auto sets_skip_rows = [](const std::string& one) {
    return one.starts_with("data.train.skip_rows");
  };
  if (std::ranges::none_of(job.settings, sets_skip_rows)) source.csv.skip_rows = 0;
  return spec;
}

absl::Status CheckReplacesNothing(const std::string& output, const Job& job, const DataSpec& spec) {
  Strings needed = {spec.eval->path, spec.record, job.model.weights};
  for (const DataSource& source : {job.data.train, job.data.eval.value_or(DataSource())})
    std::ranges::copy(source.Paths(), std::back_inserter(needed));
  for (const std::string& path : needed) {
    if (std::error_code ignored; !fs::equivalent(path, output, ignored)) continue;
    return Invalid("--output ", output,
                   " would replace the inputs or a file of the job; name another file");
  }
  return absl::OkStatus();
}

absl::Status RefuseOutputFormat(const std::string& output) {
  return Invalid("--output ", output, ": predictions are CSV or JSON Lines; name a .csv or a ",
                 ".jsonl file. Only a class for each pixel can be .npy");
}

absl::StatusOr<PredictionTable> MakeTable(Job job, const Model& model, const DataRecord& record,
                                          const std::string& output) {
  using enum PredictionTable::Format;
  LetDataUsePython(job.data);
  int64_t class_axis = -1;
  if (job.loss.type == "cross_entropy") {
    LS_TRY_ASSIGN(class_axis, FindClassAxis(job, model));
  }
  const auto format = output.ends_with(".jsonl") ? kJsonLines
                      : output.ends_with(".npy") ? kNpy
                                                 : kCsv;
  const Shape shape = VisibleShape(model.graph, {model.output, model.output_is_channels_last});
  PredictionTable table(format, job.loss.type, SampleOf(shape), class_axis == 1, record);
  if (format == kNpy && !table.has_maps()) return RefuseOutputFormat(output);
  return table;
}

absl::StatusOr<Prediction> PreparePrediction(Registry& registry, const JobOptions& options,
                                             const PredictOptions& paths) {
  for (const char* suffix : {".json", ".npz", ".parquet", ".pt", ".xlsx"}) {
    if (paths.output.ends_with(suffix)) return RefuseOutputFormat(paths.output);
  }
  LS_TRY_ASSIGN(const JobFile file, LoadJob(registry, options, RunWeights::kRequired));
  const Job& job = file.job;
  LS_TRY_ASSIGN(const DataSpec spec, SpecForInputs(job.data, options, paths.inputs));
  LS_TRY(CheckReplacesNothing(paths.output, job, spec));
  InputFiles files;
  Prediction prediction;
  LS_TRY_ASSIGN(prediction.data, JobData::Open(spec, job.seed, /*trains=*/false, files));
  const Dataset& data = *prediction.data.eval;
  LS_TRY_ASSIGN(prediction.inputs, PredictionInputs::Match(job.model, data));
  LS_TRY_ASSIGN(prediction.predictor,
                Predictor::Create(registry, job,
                                  {.device = file.device,
                                   .threads = file.threads.value_or(AvailableCores()),
                                   .sample = prediction.inputs.sample()}));
  LS_TRY(prediction.inputs.Check(prediction.predictor->model()));
  LS_TRY_ASSIGN(prediction.table, MakeTable(job, prediction.predictor->model(),
                                            prediction.data.record, paths.output));
  const bool has_groups = !prediction.predictor->model().mixes_samples.empty();
  prediction.batch_size = has_groups ? std::min(GroupSize(job.train), data.size())
                                     : std::min(MicroBatchLimit(job.train), kMaxBatch);
  SayWhichWeights(job.model);
  return prediction;
}

absl::Status Predict(const Prediction& prediction, ByteSink write) {
  const Dataset& data = *prediction.data.eval;
  PredictionTable table = prediction.table.value();
  LS_TRY(write(table.Header(data.size())));
  for (int64_t first = 0; first < data.size(); first += prediction.batch_size) {
    const int64_t count = std::min(prediction.batch_size, data.size() - first);
    LS_TRY_ASSIGN(const Predictor::Output output,
                  prediction.inputs.Run(*prediction.predictor, {first, first + count}));
    const size_t width = output.values.size() / count;
    std::string lines;
    for (int64_t i = 0; i < count; ++i) {
      const auto id = data.ids ? std::optional(data.ids(first + i)) : std::nullopt;
      LS_TRY_ASSIGN(const std::string line,
                    table.Row(first + i, id, std::span(output.values).subspan(i * width, width)));
      lines += line;
    }
    LS_TRY(write(lines));
  }
  PrintNotes(table.Notes());
  return absl::OkStatus();
}

// An ordinary file appears whole or not at all. A pipe, a device or a link is written through.
ExitCode PredictToFile(const Prediction& prediction, const std::string& path) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(path, ignored);
  const bool is_direct = fs::exists(status) && !fs::is_regular_file(status);
  const std::string draft = is_direct ? path : path + run_file::DraftSuffix(getpid());
  const Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file.valid()) return PrintSetupError(SystemError("cannot create ", path));
  const bool is_terminal = isatty(file.get()) != 0;
  absl::Status outcome = Predict(prediction, [&](std::string_view lines) {
    return At(path, is_terminal ? WriteAll(file, Printable(lines)) : WriteAll(file, lines));
  });
  if (!is_direct) {
    if (outcome.ok()) outcome = PublishFile(draft, path);
    fs::remove(draft, ignored);
  }
  if (!outcome.ok()) return PrintError(ExitCode::kFailed, outcome);
  std::cerr << "Wrote " << Plural(prediction.data.eval->size(), "prediction") << " to " << path
            << "\n";
  return ExitCode::kDone;
}

}  // namespace

ExitCode PredictCommand(Registry& registry, const JobOptions& job, const PredictOptions& options) {
  const absl::StatusOr<Prediction> prediction = PreparePrediction(registry, job, options);
  if (!prediction.ok()) return PrintSetupError(prediction.status());
  PrintNotes(prediction->data.notes);
  if (!options.output.empty()) return PredictToFile(*prediction, options.output);
  const absl::Status outcome = Predict(*prediction, [](std::string_view lines) {
    return std::cout << lines ? absl::OkStatus() : absl::CancelledError();
  });
  // The caller reports a standard output that has failed.
  return outcome.ok() || !std::cout ? ExitCode::kDone : PrintError(ExitCode::kFailed, outcome);
}

}  // namespace lockstep
