#include "launcher/run/verify.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <random>

#include "absl/strings/ascii.h"
#include "core/base/hash.h"
#include "core/base/passing_error.h"
#include "core/state/folder_lock.h"
#include "core/state/frozen_file.h"
#include "core/state/seal.h"
#include "launcher/job_file/changes.h"
#include "launcher/run/metrics_file.h"
#include "launcher/run/model_export.h"
#include "launcher/run/names.h"
#include "launcher/run/result.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The first line of job.yaml, by which a run is told from someone else's files of the same names.
constexpr std::string_view kJobHeader =
    "# Written by Lockstep: this run's job, with defaults filled in.";
constexpr std::string_view kJobSeal = " Checksum: ";

// Keeps only an error that may pass, which says nothing of whether a file is whole.
absl::Status IfItMayPass(const absl::Status& status) {
  return MayPass(status) ? status : absl::OkStatus();
}

// Gives any other error as one that the user has to mend.
absl::Status AsRefusal(const absl::Status& status) {
  return status.ok() || MayPass(status) ? status : Invalid(status.message());
}

// Gives a path in each of the run's checkpoints, newest first.
absl::StatusOr<std::vector<fs::path>> InCheckpoints(const fs::path& run, const std::string& name) {
  const fs::path folder = run / run_file::kCheckpoints;
  std::vector<fs::path> paths;
  std::error_code error;
  for (const fs::path& entry : fs::directory_iterator(folder, error)) {
    if (entry.filename().string().starts_with(CheckpointDirectory::kPrefix) &&
        !entry.has_extension())
      paths.push_back(entry / name);
  }
  if (error) LS_TRY(IfItMayPass(FileError(error, "cannot list " + folder.string())));
  std::ranges::sort(paths, std::greater<>());
  return paths;
}

// All of a job's machines may restore a file at once, in containers with equal pids.
fs::path DraftToRestore(const fs::path& file) {
  return absl::StrCat(file.string(), ".", std::random_device()(), run_file::DraftSuffix(getpid()));
}

// Puts what `write` gives, which comes from `source`, in the place of a damaged file.
absl::Status RestoreFile(const fs::path& run, const fs::path& file, const fs::path& source,
                         absl::FunctionRef<absl::Status(ByteSink)> write) {
  const fs::path draft = DraftToRestore(file);
  // Only the job that holds a folder writes to it.
  absl::Status status = FolderLock::IsHeld(run).value_or(false)
                            ? Invalid("a job is running in ", run.string())
                            : StreamToFile(draft, write);
  std::error_code ignored;
  if (status.ok()) {
    const fs::path aside = absl::StrCat(file.string(), CheckpointDirectory::kSetAside);
    fs::remove(aside, ignored);
    fs::create_hard_link(file, aside, ignored);
    status = PublishFile(draft, file);
  }
  if (!status.ok()) {
    fs::remove(draft, ignored);
    return AsRefusal(At(absl::StrCat(file.string(), " is damaged, and could not be restored from ",
                                     source.string(), ", which is whole"),
                        status));
  }
  std::cerr << absl::StrCat("Warning: ", file.string(), " was damaged, and has been restored from ",
                            source.string(), "\n");
  return absl::OkStatus();
}

// Gives the step at which the run last finished. Unless it `may_have_gone_on`, that must be its
// last event.
std::optional<int64_t> FinalStepOf(const fs::path& run, bool may_have_gone_on) {
  const auto file = MapForReading(run / run_file::kMetrics);
  const auto is_done = [](const RunEvent& event) {
    return event.As<RunEvent::End>() != nullptr && event.As<RunEvent::End>()->status == "done";
  };
  const std::optional<RunEvent> last =
      FindLastEvent(file.ok() ? (*file)->bytes() : "",
                    [&](const RunEvent& event) { return !may_have_gone_on || is_done(event); });
  return last && is_done(*last) ? std::optional(last->As<RunEvent::End>()->step) : std::nullopt;
}

// Gives the weights in the export that the run writes by itself.
fs::path ExportedWeightsOf(const fs::path& run) {
  return IsLoraRun(run) ? run / run_file::kAdapter / peft_file::kWeights
                        : run / run_file::kExport / run_file::kModel;
}

// Maps and verifies `source`, and gives its weights in the form that `file` would have them in.
absl::StatusOr<WeightsFile> MapInFormOf(const fs::path& file, const fs::path& source) {
  LS_TRY_ASSIGN(WeightsFile copy, WeightsFile::Map(source));
  if (ModulesWithAdapters(copy.tensors).empty()) return MapWholeWeights(source);
  LS_TRY(copy.Verify());
  copy.tensors = FromPeftNames(copy.tensors);
  if (file.filename() == peft_file::kWeights) copy.tensors = ToPeftNames(copy.tensors);
  return Sealed(std::move(copy.tensors), std::move(copy.metadata));
}

// Gives the file that must hold the same weights as `file` did, going by their places in the run.
std::optional<fs::path> TwinOf(const fs::path& run, const fs::path& file) {
  fs::path exported = ExportedWeightsOf(run);
  const bool is_previous = file == run / run_file::kPreviousModel;
  const std::optional<int64_t> step = FinalStepOf(run, is_previous);
  if (!step) return std::nullopt;
  if (is_previous || file == run / run_file::kModel)
    return CheckpointDirectory(run / run_file::kCheckpoints).PathOf(*step) / run_file::kModel;
  if (IsOlderThanModel(run, exported) || IsCustomExport(exported.parent_path()))
    return std::nullopt;
  if (file == run / run_file::kBest) return exported;
  return file == exported ? std::optional(ResultOf(run)) : std::nullopt;
}

// DATA_LOSS means that the file is damaged and that the run has no whole copy.
absl::Status VerifyWeightsFile(const fs::path& run, const fs::path& file) {
  const auto mapped = MapForReading(file);
  if (!mapped.ok()) return IfItMayPass(mapped.status());  // Its reader reports any other error.
  const absl::StatusOr<WeightsFile> opened = WeightsFile::Open(InputFile(*mapped));
  absl::Status damage = opened.ok() ? opened->Verify() : opened.status();
  if (damage.ok()) return damage;
  Metadata label;
  ParseSafetensors((*mapped)->bytes(), &label).IgnoreError();

  LS_TRY_ASSIGN(std::vector<fs::path> sources, InCheckpoints(run, run_file::kModel));
  sources.insert(sources.end(),
                 {run / run_file::kModel, run / run_file::kBest, ExportedWeightsOf(run)});
  const std::optional<fs::path> twin = TwinOf(run, file);
  absl::Status unread;
  for (const fs::path& source : sources) {
    absl::StatusOr<WeightsFile> copy = MapInFormOf(file, source);
    unread.Update(IfItMayPass(copy.status()));
    if (!copy.ok()) continue;
    const auto restore = [&](const Metadata& metadata) {
      return RestoreFile(run, file, source, [&](ByteSink write) {
        return StreamWeightsFile({copy->tensors, metadata}, write);
      });
    };
    // If the header has survived, its seal tells which tensors belong to it.
    if (SealSources(copy->tensors, label).value_or(Metadata()) == label && !label.empty())
      return restore(label);
    const Metadata& own = copy->metadata;
    if (source == twin &&
        (own.contains(kWeightsSeal) || Checkpoint::Open(source.parent_path()).ok()) &&
        (file.filename() != run_file::kBest || own.contains("value"))) {
      return restore(own);
    }
  }
  LS_TRY(unread);
  return absl::DataLossError(absl::StrCat(
      file.string(), " is damaged, and no checkpoint holds a whole copy: ", damage.message()));
}

bool IsWholeRecord(std::string_view name, std::string_view text) {
  if (name != run_file::kGraph) return IsWholeJson(text);
  // A graph of a later version is whole too, and its reader says what to do about it.
  return WithGraphChecksum(text) == text || ParseGraphFile(std::string(text)).ok();
}

absl::Status VerifyJsonFiles(const fs::path& run) {
  for (const char* name : {run_file::kData, run_file::kGeneration, run_file::kBaseModel,
                           run_file::kGraph, run_file::kImport}) {
    const auto file = MapForReading(run / name);
    LS_TRY(IfItMayPass(file.status()));
    if (!file.ok() || IsWholeRecord(name, (*file)->bytes())) continue;
    absl::Status status = Invalid((run / name).string(), " is damaged, and no checkpoint holds a ",
                                  "whole copy; restore it from a copy of the run");
    LS_TRY_ASSIGN(const std::vector<fs::path> sources, InCheckpoints(run, NameOfCopy(name)));
    for (const fs::path& source : sources) {
      const auto copy = MapForReading(source);
      if (MayPass(copy.status())) status = copy.status();
      if (!copy.ok() || !IsWholeRecord(name, (*copy)->bytes())) continue;
      status = RestoreFile(run, run / name, source,
                           [&](ByteSink write) { return write((*copy)->bytes()); });
      break;
    }
    LS_TRY(status);
  }
  return absl::OkStatus();
}

// Whether `text` has been cut off in the middle of a line of `whole`, or holds control codes.
bool LooksDamaged(std::string_view text, std::string_view whole) {
  const auto is_code = [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); };
  return std::ranges::any_of(text, is_code) ||
         (whole.starts_with(text) && !text.ends_with('\n') && whole[text.size()] != '\n');
}

bool ChangesWhatWeightsCompute(const Change& change) {
  if (change.IsOfFirstWeights()) return false;
  return change.IsUnder("model") || change.IsUnder("loss") || change.IsUnder("data.normalize") ||
         change.IsUnder("data.normalize_targets");
}

// Gives the run folder that holds a file of weights, if one does.
std::optional<fs::path> RunHolding(const fs::path& weights) {
  fs::path folder = weights.parent_path();
  if (folder.filename() == run_file::kExport || folder.filename() == run_file::kAdapter)
    folder = folder.parent_path();
  const fs::path name = weights.filename();
  const bool is_ours = name == run_file::kModel || name == run_file::kBest ||
                       name == run_file::kPreviousModel || name == peft_file::kWeights;
  return is_ours && IsOurJobFile(folder / run_file::kJob) && !Checkpoint::IsOurs(folder)
             ? std::optional(folder)
             : std::nullopt;
}

}  // namespace

std::string FormatRunJob(std::string_view job_text) {
  return absl::StrCat(kJobHeader, kJobSeal, FormatHash(HashBytes(job_text)), "\n", job_text);
}

bool IsOurJobFile(const fs::path& path) {
  std::string line;
  return std::getline(std::ifstream(path), line) && line.starts_with(kJobHeader);
}

std::string NameOfCopy(std::string_view file) { return absl::StrCat("copy-of-", file); }

absl::Status VerifyJobFile(const fs::path& path, bool uses_weights) {
  const fs::path run = path.parent_path();
  if (path.filename() != run_file::kJob || !Exists(run / run_file::kMetrics))
    return absl::OkStatus();
  LS_TRY_ASSIGN(const std::string text, ReadFile(path, kMaxYamlBytes));
  const std::string header = text.substr(0, text.find('\n') + 1);
  const std::string body = text.substr(header.size());
  const bool is_sealed = header.starts_with(absl::StrCat(kJobHeader, kJobSeal));
  if (text == FormatRunJob(body)) return absl::OkStatus();
  // A file with no seal is another program's, an earlier release's, or one that the user vouches
  // for.
  if (!is_sealed && !LooksDamaged(text, kJobHeader)) return absl::OkStatus();

  const auto search = CheckpointDirectory(run / run_file::kCheckpoints).FindNewest();
  LS_TRY(IfItMayPass(search.status()));
  std::string change = "it does not match the checksum in its first line";
  if (search.ok() && search->newest) {
    const fs::path source = search->newest->folder() / run_file::kJob;
    const std::string& saved = search->newest->provenance().job_text;
    const std::string whole = FormatRunJob(saved);
    if (LooksDamaged(text, whole))
      return RestoreFile(run, path, source, [&](ByteSink write) { return write(whole); });
    if (!uses_weights) return absl::OkStatus();
    LS_TRY_ASSIGN(const YamlNode before, ParseYaml(saved, source));
    LS_TRY_ASSIGN(const YamlNode after, ParseYaml(text, path));
    const std::vector<Change> changes = FindChanges(before, after);
    if (changes.empty()) return absl::OkStatus();
    const auto grave = std::ranges::find_if(changes, ChangesWhatWeightsCompute);
    if (grave != changes.end()) {
      return Invalid(path.string(), " has changed since the run wrote it (", grave->Describe(),
                     "); undo that or, if you meant it, delete the checksum from its first line");
    }
    change = changes.front().Describe();
  } else if (LooksDamaged(text, "\n")) {
    return Invalid(path.string(), " is damaged, and no checkpoint holds a whole copy; restore it ",
                   "from a copy of the run");
  }
  std::cerr << absl::StrCat("Warning: ", path.string(), " has changed since the run wrote it (",
                            change, ")\n");
  return absl::OkStatus();
}

absl::Status VerifyInputsFromRun(const Job& job) {
  const ModelSpec& model = job.model;
  if (!job.data.record.empty()) LS_TRY(VerifyJsonFiles(fs::path(job.data.record).parent_path()));
  const bool reads_folder = model.weights.empty() && !model.pretrained.empty();
  if (reads_folder) LS_TRY(VerifyExport(model.pretrained));
  const fs::path weights =
      reads_folder ? fs::path(model.pretrained) / run_file::kModel : fs::path(model.weights);
  const auto verify = [](const fs::path& file) {
    const std::optional<fs::path> run = RunHolding(file);
    return run ? AsRefusal(VerifyWeightsFile(*run, file)) : absl::OkStatus();
  };
  LS_TRY(verify(weights));
  if (model.adapter.empty() || HoldsAdapters(weights)) return absl::OkStatus();
  LS_TRY(VerifyExport(model.adapter));
  return verify(fs::path(model.adapter) / peft_file::kWeights);
}

void RestoreUnreadableAdapter(const fs::path& folder) {
  const fs::path file = folder / peft_file::kWeights;
  const std::optional<fs::path> run = RunHolding(file);
  if (run && !HoldsAdapters(file)) VerifyWeightsFile(*run, file).IgnoreError();
}

absl::Status VerifyRunToResume(const fs::path& run) {
  LS_TRY(VerifyJobFile(run / run_file::kJob, /*uses_weights=*/false));
  if (!IsOurJobFile(run / run_file::kJob)) return absl::OkStatus();
  LS_TRY(VerifyJsonFiles(run));
  const fs::path model = run / run_file::kModel;
  if (const absl::Status status = VerifyWeightsFile(run, model); !status.ok()) {
    const auto search = CheckpointDirectory(run / run_file::kCheckpoints).FindNewest();
    LS_TRY(IfItMayPass(search.status()));
    if (!absl::IsDataLoss(status) || !search.ok() || !search->newest ||
        FolderLock::IsHeld(run).value_or(false)) {
      return AsRefusal(status);
    }
    const absl::Status moved =
        PublishFile(model, absl::StrCat(model.string(), CheckpointDirectory::kSetAside));
    if (!absl::IsNotFound(moved)) LS_TRY(moved);  // Another of the job's machines may come first.
    std::cerr << absl::StrCat("Warning: ", model.string(), " is damaged; it has been set aside, ",
                              "and the run makes it again\n");
  }
  for (const char* name : {run_file::kBest, run_file::kPreviousModel}) {
    const absl::Status status = VerifyWeightsFile(run, run / name);
    if (status.ok()) continue;
    LS_TRY(IfItMayPass(status));
    // A finished run has nothing else to show, while one that goes on replaces both files.
    if (Exists(model) && ResultOf(run) == run / name) {
      return Invalid(status.message(), ". To take the last weights instead, remove the file");
    }
    std::cerr << absl::StrCat("Warning: ", status.message(), "\n");
  }
  return absl::OkStatus();
}

bool LacksFrozenFile(const JobPlan& plan, const fs::path& run) {
  FrozenWeights& frozen = plan.frozen();
  if (frozen.empty() || FrozenSealNamedBy(ResultOf(run)).value_or("") != frozen.seal())
    return false;
  // A frozen file that the plan reads has been verified.
  const std::string name = FrozenFileName(frozen.seal());
  return !plan.job().frozen_source.ends_with(name) &&
         !MapFrozenFile(run / run_file::kCheckpoints / name, frozen.seal()).ok();
}

absl::Status RestoreFrozenFile(const JobPlan& plan, const OutputFolder& run) {
  const CheckpointDirectory directory(run.path() / run_file::kCheckpoints);
  const fs::path draft = DraftToRestore(run.path() / run_file::kModel);
  std::error_code ignored;
  fs::create_directory(directory.folder(), ignored);
  absl::Status status = WriteWeightsFile(directory.FrozenDraftFor(draft), plan.frozen().File());
  if (status.ok()) status = directory.PublishFrozenFile(draft, plan.frozen().seal());
  fs::remove(directory.FrozenDraftFor(draft), ignored);
  const std::string file =
      run.Show((directory.folder() / FrozenFileName(plan.frozen().seal())).string());
  if (status.ok()) std::cerr << absl::StrCat("Saved ", file, " again\n");
  return At(file + " was not written", run.Show(status));
}

}  // namespace lockstep
