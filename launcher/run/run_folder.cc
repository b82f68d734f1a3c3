#include "launcher/run/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/passing_error.h"
#include "core/state/seal.h"
#include "launcher/run/export_folder.h"
#include "launcher/run/report_mark.h"
#include "launcher/run/state_dict.h"
#include "launcher/run/verify.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

bool IsRankLog(std::string_view name, std::string_view suffix) {
  int rank = 0;
  return absl::ConsumePrefix(&name, "rank-") && absl::ConsumeSuffix(&name, suffix) &&
         absl::ConsumeSuffix(&name, ".log") && absl::SimpleAtoi(name, &rank);
}

// A draft's name is that of its final place, followed by numbers and by our suffixes.
bool IsDraftOf(std::string_view name, std::string_view place) {
  while (absl::ConsumeSuffix(&name, kUnfinished) ||
         absl::ConsumeSuffix(&name, CheckpointDirectory::kSetAside)) {
  }
  return absl::ConsumePrefix(&name, place) && !name.empty() &&
         name.find_first_not_of("0123456789.-") == std::string_view::npos;
}

absl::Status MakeFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (!error) return absl::OkStatus();
  return FileError(error, "cannot create the folder " + path.string(), "; choose another --output");
}

}  // namespace

absl::Status RunFolder::LockIfUsed(std::optional<int64_t> job_id) {
  if (!Exists(path() / FolderLock::kName)) return absl::OkStatus();
  // A finished run may be read-only, and then needs no lock.
  const absl::Status locked = output_.Lock(job_id);
  return absl::IsPermissionDenied(locked) ? absl::OkStatus() : locked;
}

void RunFolder::SetTexts(std::string_view job_text, std::map<std::string, std::string> records) {
  job_file_ = FormatRunJob(job_text);
  records_ = std::move(records);
  for (auto& [name, text] : records_) {
    if (name != run_file::kGraph) text = SealJson(text);  // A graph has a checksum of its own.
  }
}

bool RunFolder::IsJobOfRun(const fs::path& file) {
  return file.filename() == run_file::kJob && Exists(file.parent_path() / run_file::kMetrics) &&
         IsOurJobFile(file);
}

absl::Status RunFolder::CheckIsFree() const {
  if (Checkpoint::IsOurs(path())) {
    return Invalid(path().string(), " is a checkpoint; name the run folder that holds it");
  }
  if (std::error_code ignored;
      IsTaken(directory().folder()) && !fs::is_directory(directory().folder(), ignored)) {
    return Invalid(directory().folder().string(),
                   " is not a folder, or a link to one that is gone; restore or remove it");
  }
  const std::vector<fs::path> earlier = EarlierFiles();
  if (earlier.empty()) return absl::OkStatus();
  // Checkpoints that were copied here alone are enough to resume from.
  if (!std::ranges::all_of(earlier, Checkpoint::IsOurs) && !IsOurJobFile(path() / run_file::kJob)) {
    return Invalid(earlier.front().string(), " is in the way, and is not part of a Lockstep run; ",
                   "choose another --output");
  }
  if (if_taken_ != IfTaken::kRefuse) return absl::OkStatus();
  return Invalid(path().string(), " already holds a run; pass --resume to go on with it or ",
                 "--overwrite to replace it, or choose another --output");
}

absl::Status RunFolder::Begin(const std::vector<std::string>& inputs) {
  LS_TRY(CheckIsFree());
  LS_TRY(CheckInputsSurvive(inputs));
  const bool is_taken = !EarlierFiles().empty();
  RemoveUnfinishedFiles();

  is_waiting_ = true;
  LS_TRY(
      WriteFileDurably(absl::StrCat((path() / run_file::kJob).string(), kUnfinished), job_file_));
  if (!is_taken || (if_taken_ == IfTaken::kResume && !IsTaken(path() / run_file::kJob)))
    LS_TRY(TakeOver());
  LS_TRY(MakeFolder(path() / run_file::kLogs));
  return OpenMetrics();
}

void RunFolder::Release() {
  metrics_.Close();
  tensorboard_.reset();
  address_file_ = Fd();
  is_waiting_ = false;
}

absl::Status RunFolder::Adopt() {
  output_.Remember(run_file::kBest);
  is_waiting_ = IsTaken(absl::StrCat((path() / run_file::kJob).string(), kUnfinished));
  return OpenMetrics();
}

absl::Status RunFolder::OpenMetrics() {
  tensorboard_.emplace(path() / run_file::kTensorBoard);
  LS_TRY_ASSIGN(metrics_, MetricsFile::Open(absl::StrCat((path() / run_file::kMetrics).string(),
                                                         keeps_other_run() ? kUnfinished : "")));
  return absl::OkStatus();
}

absl::Status RunFolder::ShowInTensorBoard(const RunEvent& event) {
  if (!tensorboard_) return absl::OkStatus();
  tensorboard_->Add(event);
  return keeps_other_run() ? absl::OkStatus() : tensorboard_->Flush();
}

// A launcher that was killed leaves the address behind, but not its lock on that file.
std::optional<RunFolder::Contact> RunFolder::FindCoordinator(const fs::path& path) {
  const auto file = OpenForReading(path / run_file::kCoordinator);
  if (!file.ok() || flock(file->get(), LOCK_SH | LOCK_NB) == 0) return std::nullopt;
  const std::string text = ReadFile(path / run_file::kCoordinator, 1 << 10).value_or("");
  const size_t end = text.find('\n');
  if (end == std::string::npos) return std::nullopt;
  return Contact{text.substr(0, end), text.substr(end + 1)};
}

// The file is made anew, so that nobody else has locked it or may read it.
void RunFolder::NoteCoordinator(const Contact& contact) {
  const fs::path file = path() / run_file::kCoordinator;
  unlink(file.c_str());
  address_file_ = Fd(open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (WriteAll(address_file_, contact.address + "\n" + contact.token).ok())
    flock(address_file_.get(), LOCK_EX);
}

std::vector<fs::path> RunFolder::FilesInOurPlaces(std::string_view suffix) const {
  using namespace run_file;  // NOLINT(google-build-using-namespace)
  std::vector<fs::path> files;
  for (const char* name : {kModel, kPreviousModel, kBest, kData, kGeneration, kBaseModel, kGraph,
                           kImport, kJob, kMetrics, kTrace}) {
    const fs::path file = path() / absl::StrCat(name, suffix);
    if (IsTaken(file)) files.push_back(file);
  }
  std::error_code ignored;
  for (const fs::path& log : fs::directory_iterator(path() / kLogs, ignored)) {
    if (IsRankLog(log.filename().string(), suffix)) files.push_back(log);
  }
  return files;
}

std::vector<fs::path> RunFolder::EarlierFiles() const {
  std::vector<fs::path> files = FilesInOurPlaces("");
  for (const int64_t step : directory().Steps()) files.push_back(directory().PathOf(step));
  return files;
}

absl::Status RunFolder::CheckInputsSurvive(const std::vector<std::string>& inputs) const {
  std::error_code ignored;
  std::vector<fs::path> doomed = EarlierFiles();
  doomed.insert(doomed.end(), {path() / run_file::kExport, path() / run_file::kAdapter});
  for (const fs::path& file : doomed) {
    for (const fs::path input : inputs) {
      if (!fs::equivalent(file, input, ignored) &&
          !fs::equivalent(file, fs::canonical(input, ignored).parent_path(), ignored)) {
        continue;
      }
      return Invalid("the job reads ", input.string(), ", which this run would remove; choose ",
                     "another --output");
    }
  }
  return absl::OkStatus();
}

absl::Status RunFolder::TakeOver() {
  if (!is_waiting_) return absl::OkStatus();
  if (keeps_other_run()) {
    // job.yaml stays until it is replaced, so that the folder is always known to be ours.
    LS_TRY(directory().Clear());
    LS_TRY(RemoveExport(path() / run_file::kExport, kModelExport));
    LS_TRY(RemoveExport(path() / run_file::kAdapter, kAdapterExport));
    LS_TRY(TensorBoardLog::Remove(path() / run_file::kTensorBoard));
    std::vector<fs::path> files = FilesInOurPlaces("");
    if (IsOurReport(path() / run_file::kReport)) files.push_back(path() / run_file::kReport);
    if (IsOurStateDict(path() / run_file::kStateDict))
      files.push_back(path() / run_file::kStateDict);
    for (const fs::path& file : files) {
      std::error_code error;
      if (file.filename() != run_file::kJob) fs::remove(file, error);
      if (error) return FileError(error, "cannot remove " + file.string());
    }
    LS_TRY(directory().RemoveUnusedFrozenFiles());
  } else if (IsTaken(path() / run_file::kModel)) {
    LS_TRY(PublishFile(path() / run_file::kModel, path() / run_file::kPreviousModel));
  }
  is_waiting_ = false;
  for (const fs::path& file : FilesInOurPlaces(kUnfinished)) {
    LS_TRY(PublishFile(file, fs::path(file).replace_extension()));
  }
  output_.Remember(run_file::kBest);
  return absl::OkStatus();
}

std::string RunFolder::LogPath(int local_rank) const {
  return path() / run_file::kLogs /
         absl::StrCat("rank-", local_rank, ".log", keeps_other_run() ? kUnfinished : "");
}

absl::Status RunFolder::Complete() {
  LS_TRY(TakeOver());
  if (!IsTaken(path() / run_file::kJob)) {
    LS_TRY(ReplaceFile(path() / run_file::kJob, job_file_, kUnfinished));
    tensorboard_.emplace(path() / run_file::kTensorBoard);
  }
  // Records that are right are left alone, as several machines may be saving here at once.
  for (const auto& [name, text] : records_) {
    if (ReadFile(path() / name, text.size()).value_or("") != text)
      LS_TRY(ReplaceFile(path() / name, text, kUnfinished));
  }
  metrics_.MoveTo(path() / run_file::kMetrics).IgnoreError();  // The weights matter more.
  output_.Remember(run_file::kBest);
  return output_.Restore();
}

absl::Status RunFolder::PublishCheckpoint(const std::string& draft, int64_t step) {
  const fs::path folder = directory().folder() / draft;
  for (const auto& [name, text] : records_)
    LS_TRY(WriteFileDurably(folder / NameOfCopy(name), text));
  metrics_.Sync().IgnoreError();  // A run that resumes from here must find no gap.
  if (tensorboard_) tensorboard_->Sync().IgnoreError();
  return directory().Publish(folder, step);
}

absl::Status RunFolder::PublishBest(const std::string& draft) {
  LS_TRY(directory().PublishWeights(path() / draft, path() / run_file::kBest));
  output_.Remember(run_file::kBest);
  return absl::OkStatus();
}

absl::Status RunFolder::PublishModel(const std::string& draft) {
  LS_TRY(directory().PublishWeights(path() / draft, path() / run_file::kModel));
  std::error_code ignored;
  fs::remove(path() / run_file::kPreviousModel, ignored);
  return absl::OkStatus();
}

void RunFolder::RemoveDrafts(std::string_view suffix) const {
  std::error_code ignored;
  for (const fs::path& folder : {path(), directory().folder()}) {
    for (const fs::path& entry : fs::directory_iterator(folder, ignored)) {
      const std::string name = entry.filename();
      const bool is_ours =
          folder == path() ? IsDraftOf(name, run_file::kModel) || IsDraftOf(name, run_file::kBest)
                           : IsDraftOf(name, CheckpointDirectory::kPrefix) ||
                                 IsDraftOf(name, CheckpointDirectory::kFrozenDraft);
      if (!is_ours || !name.ends_with(suffix)) continue;
      // Another machine may still be writing it, and must not publish what is left of it.
      const fs::path doomed = absl::StrCat(entry.string(), kUnfinished);
      std::error_code error;
      fs::rename(entry, doomed, error);
      fs::remove_all(error ? entry : doomed, ignored);
    }
  }
}

void RunFolder::RemoveUnfinishedFiles() const {
  RemoveDrafts(kUnfinished);
  std::error_code ignored;
  fs::remove(path() / run_file::kCoordinator, ignored);
  for (const fs::path& file : FilesInOurPlaces(kUnfinished)) fs::remove(file, ignored);
}

}  // namespace lockstep
