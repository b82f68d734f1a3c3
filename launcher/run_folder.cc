#include "launcher/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <fstream>

#include "absl/strings/ascii.h"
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

bool IsRankLog(std::string_view name) {
  int rank = 0;
  return absl::ConsumePrefix(&name, "rank-") && absl::ConsumeSuffix(&name, ".log") &&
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
  LS_TRY(folder.ClearEarlierRun(options));
  LS_TRY(MakeFolder(path / kLogFolder));
  const std::string job_path = path / kJobFile;
  LS_TRY(WriteFileDurably(job_path + ".partial", absl::StrCat(kJobHeader, "\n", job_text)));
  LS_TRY(PublishFile(job_path + ".partial", job_path));
  const std::string metrics_path = path / kMetricsFile;
  folder.metrics_ = Fd(open(metrics_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!folder.metrics_.valid()) return SystemError("cannot create ", metrics_path);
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

std::vector<fs::path> RunFolder::FilesInOurPlaces() const {
  std::error_code ignored;
  std::vector<fs::path> files = {model_path(), path_ / kJobFile, path_ / kMetricsFile,
                                 unpublished_model_path()};
  std::erase_if(files,
                [&](const fs::path& f) { return !fs::exists(fs::symlink_status(f, ignored)); });
  for (const fs::path& log : fs::directory_iterator(path_ / kLogFolder, ignored)) {
    if (IsRankLog(log.filename().string())) files.push_back(log);
  }
  return files;
}

absl::Status RunFolder::ClearEarlierRun(const Options& options) const {
  const std::vector<fs::path> files = FilesInOurPlaces();
  if (files.empty()) return absl::OkStatus();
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
  // job.yaml stays until it is replaced, so that the folder is always known to be ours.
  for (const fs::path& file : files) {
    if (file.filename() == kJobFile || fs::remove(file, error)) continue;
    return Invalid("cannot remove ", file.string(), ": ", error.message());
  }
  return absl::OkStatus();
}

std::string RunFolder::LogPath(int rank) const {
  return path_ / kLogFolder / absl::StrCat("rank-", rank, ".log");
}

absl::Status RunFolder::AppendEvent(const std::string& line) {
  return At((path_ / kMetricsFile).string(), WriteAll(metrics_, line + "\n"));
}

absl::Status RunFolder::PublishModel() const {
  return PublishFile(unpublished_model_path(), model_path());
}

void RunFolder::DiscardUnpublishedModel() const {
  std::error_code ignored;
  fs::remove(unpublished_model_path(), ignored);
}

}  // namespace lockstep
