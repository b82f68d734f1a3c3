#include <filesystem>

#include "core/base/text.h"
#include "core/data/formats/tokenizer_choice.h"
#include "core/state/merged_weights.h"
#include "core/state/stored_weights.h"
#include "core/train/class_axis.h"
#include "core/train/outside_weights.h"
#include "launcher/commands/commands.h"
#include "launcher/job_file/graph_model.h"
#include "launcher/job_file/published_vision.h"
#include "launcher/preflight/limits.h"
#include "launcher/python/python.h"
#include "launcher/run/model_export.h"
#include "launcher/run/result.h"
#include "launcher/run/run_folder.h"
#include "launcher/run/state_dict.h"
#include "launcher/system/temporary_folder.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSafetensors = ".safetensors";

bool IsSamePlace(const fs::path& first, const fs::path& second) {
  std::error_code ignored;
  return fs::equivalent(first, second, ignored);
}

// Reads what the export has to say about the model's inputs, from the run if there is one.
absl::StatusOr<DataRecord> ReadRecordToExport(const Job& job, const FamilyDef* family) {
  DataRecord record;
  if (!job.data.record.empty()) {
    LS_TRY_ASSIGN(const auto file, MapForReading(job.data.record));
    LS_TRY_ASSIGN(record, At(job.data.record, ParseDataRecord(file->bytes())));
  }
  if (family != nullptr && family->head.empty()) {
    InputFiles files;
    LS_TRY_ASSIGN(record.tokenizer, ChooseTokenizer(job.data, /*trains=*/false, files));
    record.input_shape = {1};
  } else if (job.data.record.empty() && (!job.model.graph_file || IsImported(job.model))) {
    return Invalid(family != nullptr ? "a classifier's export needs the labels and image settings"
                                     : "this model's export needs the shapes and labels",
                   " in a run's ", run_file::kData, "; name the run folder");
  }
  return record;
}

absl::Status CheckHasRun(const JobOptions& options, std::string_view output) {
  if (RunFolder::IsJobOfRun(options.DefaultOutput() / run_file::kJob)) return absl::OkStatus();
  return Invalid(options.job, " has no run folder to export into; pass --output ", output);
}

absl::StatusOr<fs::path> ChooseExportFolder(const JobOptions& options, const ExportOptions& flags,
                                            const ModelSpec& spec) {
  const fs::path run = options.DefaultOutput();
  if (flags.output.empty()) LS_TRY(CheckHasRun(options, "DIR"));
  fs::path output = flags.output.empty() ? run / run_file::kExport : fs::path(flags.output);
  const auto refuse = [&](std::string_view why) {
    return Invalid(output.string(), " ", why, "; choose another --output");
  };
  if (RunFolder::IsJobOfRun(output / run_file::kJob) || Checkpoint::IsOurs(output))
    return refuse("holds a run's own files");
  if (IsSamePlace(output, spec.pretrained) || IsSamePlace(output / run_file::kModel, spec.weights))
    return refuse("holds the weights that the job reads");
  if (Exists(output / peft_file::kConfig))
    return refuse("holds an adapter, which from_pretrained would apply to the export");
  return output;
}

absl::StatusOr<fs::path> ChooseStateDictFile(const JobOptions& options, const ExportOptions& flags,
                                             const ModelSpec& spec) {
  if (flags.output.empty()) LS_TRY(CheckHasRun(options, "FILE.safetensors"));
  fs::path output = flags.output.empty() ? options.DefaultOutput() : fs::path(flags.output);
  if (!flags.output.ends_with(kSafetensors)) output /= run_file::kStateDict;
  const bool has_name_of_run = output.filename() == run_file::kModel ||
                               output.filename() == run_file::kBest ||
                               output.filename() == run_file::kPreviousModel;
  if (IsSamePlace(output, spec.weights) ||
      (has_name_of_run && RunFolder::IsJobOfRun(output.parent_path() / run_file::kJob))) {
    return Invalid(output.string(), " is a run's own file or the job's; choose another --output");
  }
  return output;
}

absl::Status CheckRoomFor(const TensorSources& weights, const fs::path& folder) {
  uint64_t bytes = 0;
  for (const auto& [name, source] : weights) bytes += source.spec.bytes();
  const std::optional<uint64_t> room = FreeDiskSpace(folder);
  if (!room || *room >= bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the weights take ", FormatBytes(bytes), ", and its disk has ",
                   FormatBytes(*room), " free; make room, or choose another --output or --dtype"));
}

// Gives the tensors of the export, and makes `spec` describe them.
absl::StatusOr<TensorSources> WeightsToExport(const StoredWeights& stored, const Model& model,
                                              uint64_t seed, DType dtype, ModelSpec& spec) {
  if (const std::optional<std::string> note = stored.DescribeNewHead(model))
    return At(spec.origin, Invalid(*note, "; train the model first"));
  LS_TRY_ASSIGN(TensorSources weights, stored.Match(model, seed));
  LS_TRY(stored.Verify());
  if (spec.lora) weights = MergeAdapters(model, spec.lora->scaling(), std::move(weights));
  for (const auto& [alias, name] : model.aliases) {
    if (!weights.contains(alias)) continue;
    spec.config.Set("tie_word_embeddings", false);
    PrintNotes({absl::StrCat(alias, " has an adapter, so the export no longer ties it to ", name)});
  }
  for (auto& [name, source] : weights) {
    if (IsFloating(source.spec.dtype)) source = Converted(source, dtype);
  }
  return weights;
}

// Whether a run exports these weights into that folder by itself.
bool IsOwnExportOfRun(const fs::path& output, const ModelSpec& spec) {
  const fs::path run = fs::path(spec.weights).parent_path();
  std::error_code ignored;
  return !spec.lora && IsSamePlace(spec.weights, ResultOf(run)) &&
         fs::weakly_canonical(fs::absolute(output, ignored), ignored) ==
             fs::weakly_canonical(run / run_file::kExport, ignored);
}

void WarnOfExport(const std::string& text) { std::cerr << "Warning: " << OneLine(text) << "\n"; }

// PyTorch's state_dict has a tied tensor under each of its names.
absl::Status SaveStateDict(const Model& model, TensorSources weights, const fs::path& path,
                           Metadata metadata = {}) {
  for (const auto& [alias, name] : model.aliases) weights.emplace(alias, weights.at(name));
  std::error_code ignored;
  const fs::path folder = fs::absolute(path, ignored).parent_path();
  fs::create_directories(folder, ignored);
  LS_TRY(CheckRoomFor(weights, folder));
  return WriteStateDict(path, std::move(weights), std::move(metadata));
}

// The model's own library saves it, since a file may name tensors otherwise than the modules do.
absl::Status ExportThroughLibrary(const JobFile& file, const Model& model, const DataRecord& record,
                                  const TensorSources& weights, const fs::path& output) {
  using Json = nlohmann::json;
  LS_TRY_ASSIGN(Python python, StartImporter());
  LS_TRY_ASSIGN(const ExportFolder folder, ExportFolder::Open(output, kModelExport, WarnOfExport));
  LS_TRY_ASSIGN(const TemporaryFolder scratch, TemporaryFolder::Create(output));
  const fs::path state_dict = scratch.path() / run_file::kStateDict;
  LS_TRY(SaveStateDict(model, weights, state_dict));
  const Json arguments = {
      {"record", Json::parse(file.import_record)},
      {"weights", state_dict.string()},
      {"images", record.input_shape.size() == 3 ? DescribeImages(record) : Json()},
      {"target", scratch.path().string()}};
  LS_TRY_ASSIGN(const Strings warnings, python.Call<Strings>("export_model", arguments));
  std::ranges::for_each(warnings, WarnOfExport);
  if (record.target_normalization) {
    WarnOfExport(absl::StrCat("the model's outputs are normalized targets; multiply them by [",
                              absl::StrJoin(record.target_normalization->std, ", "), "] and add [",
                              absl::StrJoin(record.target_normalization->mean, ", "), "]"));
  }
  return WriteImportedExport(scratch.path(), record, folder);
}

absl::Status WriteExport(const ModelExport& exported, const TensorSources& weights,
                         const fs::path& output) {
  LS_TRY_ASSIGN(const ExportFolder folder, ExportFolder::Open(output, kModelExport, WarnOfExport));
  LS_TRY(CheckRoomFor(weights, output));
  const ModelSpec& spec = exported.job.model;
  return exported.WriteTo(folder, [&](const fs::path& path) -> absl::Status {
    SayWhichWeights(spec);
    PrintNotes(NotesOnOverrides(spec));
    if (!exported.is_copy_of_result) return SealIntoFile(path, weights);
    LS_TRY_ASSIGN(const WeightsFile result, WeightsFile::Map(spec.weights));
    return WriteWeightsFile(path, result);
  });
}

// The run's own device may be absent here, and none is needed.
JobOptions OnTheCpu(JobOptions options) {
  options.device = "cpu";
  options.settings.emplace_back("cluster.communicator=auto");
  return options;
}

absl::Status Export(Registry& registry, const JobOptions& options, const ExportOptions& flags) {
  LS_TRY_ASSIGN(const JobFile file, LoadJob(registry, OnTheCpu(options), RunWeights::kRequired));
  const ModelSpec& spec = file.job.model;
  const FamilyDef* family = FamilyToExport(registry, spec);
  if (!StoredWeights::AreNamedBy(spec))
    return Invalid(options.job,
                   " names no weights to export; give a run folder, or pass --weights");
  const bool is_plain =
      flags.output.ends_with(kSafetensors) || (family == nullptr && !IsImported(spec));
  LS_TRY_ASSIGN(const fs::path output,
                (is_plain ? ChooseStateDictFile : ChooseExportFolder)(options, flags, spec));
  LS_TRY_ASSIGN(const DataRecord record, ReadRecordToExport(file.job, family));
  InputFiles files;
  LS_TRY_ASSIGN(const StoredWeights stored, StoredWeights::Open(registry, spec, files));
  const Shape& sample =
      spec.graph_file ? spec.graph_file->inputs.front().spec.shape : record.input_shape;
  LS_TRY_ASSIGN(const Model model,
                BuildForward(registry, spec, Batched(1, sample), stored.Shapes()));
  ModelExport exported = {file.job, model, record, flags.dtype};
  LS_TRY_ASSIGN(const TensorSources weights,
                WeightsToExport(stored, model, file.job.seed, flags.dtype, exported.job.model));

  const std::string failure = output.string() + " was not written";
  std::string done = "Saved " + output.string();
  if (is_plain) {
    SayWhichWeights(spec);
    Metadata metadata = WeightsFile::Map(spec.weights).value_or(WeightsFile()).metadata;
    std::erase_if(metadata, [](const auto& entry) { return entry.first != kClassAxis; });
    LS_TRY(At(failure, SaveStateDict(model, weights, output, metadata)));
    done += " for load_state_dict";
  } else if (family == nullptr) {
    SayWhichWeights(spec);
    LS_TRY(At(failure, ExportThroughLibrary(file, model, record, weights, output)));
    done += " for " + nlohmann::json::parse(file.import_record).value("library", "");
  } else {
    exported.is_copy_of_result =
        options.settings.empty() && flags.dtype == DType::kF32 && IsOwnExportOfRun(output, spec);
    LS_TRY(At(failure, WriteExport(exported, weights, output)));
    done = exported.Announce(output);
  }
  std::cout << OneLine(done) << (stored.adapters().path.empty() ? "" : ", with the adapter merged")
            << "\n";
  return absl::OkStatus();
}

}  // namespace

ExitCode ExportCommand(Registry& registry, const JobOptions& job, const ExportOptions& options) {
  const absl::Status status = Export(registry, job, options);
  return status.ok() ? ExitCode::kDone : PrintSetupError(status);
}

}  // namespace lockstep
