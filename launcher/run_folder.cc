#include "launcher/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kLogFolder = "logs";
// The first line of job.yaml, by which a run is told from someone else's files of the same names.
constexpr std::string_view kJobHeader =
    "# Written by Lockstep: this run's job, with defaults filled in.";

bool IsRankLog(std::string_view name, const std::string& suffix) {
  int rank = 0;
  return absl::ConsumePrefix(&name, "rank-") && absl::ConsumeSuffix(&name, ".log" + suffix) &&
         absl::SimpleAtoi(name, &rank);
}

bool IsOurJobFile(const fs::path& path) {
  std::string line;
  return std::getline(std::ifstream(path), line) && line.starts_with(kJobHeader);
}

absl::Status MakeFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (!error) return absl::OkStatus();
  return Invalid("cannot create the folder ", path.string(), ": ", error.message(),
                 "; choose another --output");
}

}  // namespace

absl::StatusOr<RunFolder> RunFolder::Create(const fs::path& path, const std::string& job_text,
                                            const Options& options) {
  RunFolder folder;
  folder.path_ = path;
  LS_TRY(MakeFolder(path));
  LS_TRY(folder.Lock());
  const std::vector<fs::path> earlier = folder.FilesInOurPlaces("");
  folder.keeps_earlier_run_ = !earlier.empty();
  if (folder.keeps_earlier_run_) LS_TRY(folder.CheckReplaceable(earlier, options));
  folder.RemoveUnfinishedFiles();

  LS_TRY(MakeFolder(path / kLogFolder));
  LS_TRY(WriteFileDurably((path / kJobFile).string() + kUnfinished,
                          absl::StrCat(kJobHeader, "\n", job_text)));
  const std::string metrics_path = (path / kMetricsFile).string() + kUnfinished;
  folder.metrics_ = Fd(open(metrics_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!folder.metrics_.valid()) return SystemError("cannot create ", metrics_path);
  if (!folder.keeps_earlier_run_) LS_TRY(folder.TakeFinalNames());
  return folder;
}

// Some network file systems cannot lock a folder; a run there goes unguarded.
absl::Status RunFolder::Lock() {
  lock_ = Fd(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_.valid()) return SystemError("cannot open ", path_.string());
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return Invalid("another job is running in ", path_.string(), "; choose another --output");
  }
  return absl::OkStatus();
}

std::vector<fs::path> RunFolder::FilesInOurPlaces(const std::string& suffix) const {
  std::error_code ignored;
  std::vector<fs::path> files;
  for (const char* name : {kModelFile, kJobFile, kMetricsFile}) {
    const fs::path file = path_ / (name + suffix);
    if (fs::exists(fs::symlink_status(file, ignored))) files.push_back(file);
  }
  for (const fs::path& log : fs::directory_iterator(path_ / kLogFolder, ignored)) {
    if (IsRankLog(log.filename().string(), suffix)) files.push_back(log);
  }
  return files;
}

absl::Status RunFolder::CheckReplaceable(const std::vector<fs::path>& files,
                                         const Options& options) const {
  if (!IsOurJobFile(path_ / kJobFile)) {
    return Invalid(files.front().string(), " is in the way, and is not part of a Lockstep run; ",
                   "choose another --output");
  }
  if (!options.overwrite) {
    return Invalid(path_.string(), " already holds a run; choose another --output, or pass ",
                   "--overwrite to replace it");
  }
  std::error_code error;
  for (const fs::path& file : files) {
    for (const std::string& input : options.inputs) {
      if (!fs::equivalent(file, input, error)) continue;
      return Invalid("the job reads ", input, ", which --overwrite would remove; choose another ",
                     "--output");
    }
  }
  return absl::OkStatus();
}

absl::Status RunFolder::ReplaceEarlierRun() {
  if (!std::exchange(keeps_earlier_run_, false)) return absl::OkStatus();
  // job.yaml stays until it is replaced, so that the folder is always known to be ours.
  for (const fs::path& file : FilesInOurPlaces("")) {
    std::error_code error;
    if (file.filename() != kJobFile) fs::remove(file, error);
    if (error) return Invalid("cannot remove ", file.string(), ": ", error.message());
  }
  return TakeFinalNames();
}

absl::Status RunFolder::TakeFinalNames() const {
  for (const fs::path& file : FilesInOurPlaces(kUnfinished)) {
    if (file != unpublished_model_path()) {
      LS_TRY(PublishFile(file, fs::path(file).replace_extension()));
    }
  }
  return absl::OkStatus();
}

std::string RunFolder::LogPath(int rank) const {
  return path_ / kLogFolder /
         absl::StrCat("rank-", rank, ".log", keeps_earlier_run_ ? kUnfinished : "");
}

absl::Status RunFolder::AppendEvent(const std::string& line) {
  return At((path_ / kMetricsFile).string(), WriteAll(metrics_, line + "\n"));
}

absl::Status RunFolder::PublishModel() const {
  return PublishFile(unpublished_model_path(), model_path());
}

void RunFolder::RemoveUnfinishedFiles() const {
  std::error_code ignored;
  for (const fs::path& file : FilesInOurPlaces(kUnfinished)) fs::remove(file, ignored);
}

}  // namespace lockstep
