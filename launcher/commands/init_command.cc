#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/base/file.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/templates.h"
#include "launcher/job_file/devices.h"
#include "launcher/job_file/schema.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSchemaFile = "lockstep.schema.json";

// Makes only files and folders that are new, and removes them again if anything fails.
class NewFiles {
 public:
  NewFiles() = default;
  NewFiles(const NewFiles&) = delete;
  ~NewFiles() {
    std::error_code ignored;
    for (; !made_.empty(); made_.pop_back()) fs::remove(made_.back(), ignored);
  }

  absl::Status Write(const fs::path& path, std::string_view bytes) {
    LS_TRY(MakeFolder(path.parent_path()));
    const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!file.valid()) return SystemError("cannot create ", path.string());
    made_.push_back(path);
    return At(path.string(), WriteAll(file, bytes));
  }

  void Keep() { made_.clear(); }

 private:
  absl::Status MakeFolder(const fs::path& folder) {
    if (folder.empty() || IsTaken(folder)) return absl::OkStatus();
    LS_TRY(MakeFolder(folder.parent_path()));
    if (mkdir(folder.c_str(), 0777) != 0) return SystemError("cannot create ", folder.string());
    made_.push_back(folder);
    return absl::OkStatus();
  }

  std::vector<fs::path> made_;
};

absl::StatusOr<const JobTemplate*> FindTemplate(const std::string& name) {
  Strings known;
  for (const JobTemplate& one : JobTemplates()) {
    if (name.empty() || name == one.name) return &one;
    known.push_back(absl::StrCat(one.name, " (", one.purpose, ")"));
  }
  return Invalid("unknown template '", name, "'; choose one of: ", absl::StrJoin(known, ", "));
}

// Gives a line about each thing that it wrote or kept.
absl::StatusOr<Strings> WriteAllOf(const Registry& registry, const JobTemplate& chosen,
                                   const fs::path& job) {
  NewFiles files;
  LS_TRY(files.Write(
      job, absl::StrCat("# yaml-language-server: $schema=./", kSchemaFile, "\n", chosen.job)));
  Strings lines = {absl::StrCat("Wrote ", job.string(), ": ", chosen.purpose)};
  const auto is_free = [&](const fs::path& path, const char* what) {
    const bool taken = IsTaken(path);
    lines.push_back(taken ? absl::StrCat("Kept ", path.string(), ", which was already there")
                          : absl::StrCat("Wrote ", path.string(), ": ", what));
    return !taken;
  };
  if (is_free(chosen.data, "made-up data for it")) {
    LS_TRY_ASSIGN(const SampleFiles samples, chosen.make_data(chosen.data));
    for (const auto& [path, bytes] : samples) LS_TRY(files.Write(path, bytes));
  }
  if (const fs::path schema = job.parent_path() / kSchemaFile;
      is_free(schema, "the keys of a job, for your editor")) {
    LS_TRY(files.Write(schema, JobSchema(registry, ChoicesWithBundled(registry))));
  }
  files.Keep();
  return lines;
}

std::string ForShell(const std::string& path) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("/._-", c);
  };
  std::string no_flag = path.starts_with('-') ? "./" + path : path;
  if (std::ranges::all_of(path, is_plain)) return no_flag;
  return absl::StrCat("'", absl::StrReplaceAll(no_flag, {{"'", R"('\'')"}}), "'");
}

}  // namespace

ExitCode InitCommand(const Registry& registry, const InitOptions& options) {
  const absl::StatusOr<const JobTemplate*> chosen = FindTemplate(options.template_name);
  if (!chosen.ok()) return PrintSetupError(chosen.status());
  const fs::path job = options.output;
  if (!job.has_filename() || IsTaken(job)) {
    return PrintSetupError(
        Invalid(job.string(), job.has_filename() ? " already exists" : " names a folder",
                "; name a new file, as with --output ", (*chosen)->name, "-2.yaml"));
  }
  const absl::StatusOr<Strings> lines = WriteAllOf(registry, **chosen, job);
  if (!lines.ok()) return PrintError(ExitCode::kFailed, lines.status());

  const fs::path run = "runs" / job.stem();
  std::cerr << absl::StrJoin(*lines, "\n") << "\n\nNext:\n"
            << "  lockstep train " << ForShell(job) << " -n 2\n"
            << "  lockstep " << absl::StrReplaceAll((*chosen)->use, {{"RUN_DIR", ForShell(run)}})
            << "\n";
  return ExitCode::kDone;
}

}  // namespace lockstep
