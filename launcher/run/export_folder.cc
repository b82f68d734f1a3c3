#include "launcher/run/export_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "core/base/hash.h"
#include "core/base/passing_error.h"
#include "core/state/seal.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Each line has a hash, two spaces and the name of a file.
constexpr const char* kChecksums = ".lockstep-checksums";
constexpr size_t kMaxListBytes = 1 << 20;

bool IsExportedBesideConfig(const std::string& name) {
  return name == run_file::kGeneration || name == kImageProcessorFile || IsTokenizerFile(name);
}

Strings ListedIn(const fs::path& folder) {
  const auto config =
      nlohmann::json::parse(ReadFile(folder / kModelExport.config, kMaxListBytes).value_or(""),
                            nullptr, /*allow_exceptions=*/false);
  Strings names;
  if (!config.contains(kExportMark)) return names;
  for (const nlohmann::json& name : config[kExportMark]) {
    if (name.is_string() && IsExportedBesideConfig(name)) names.push_back(name);
  }
  return names;
}

// The files in the list of checksums, by whether they match. A bad line counts against the list.
struct CheckedFiles {
  Strings whole;
  Strings changed;
};

absl::StatusOr<CheckedFiles> CheckFiles(const fs::path& folder) {
  const absl::StatusOr<std::string> listed = ReadFile(folder / kChecksums, kMaxListBytes);
  if (MayPass(listed.status())) return listed.status();
  const std::string list = listed.value_or("");
  CheckedFiles checked;
  for (const std::string_view line : absl::StrSplit(list, '\n', absl::SkipEmpty())) {
    auto [hash, name] =
        std::pair<std::string, std::string>(absl::StrSplit(line, absl::MaxSplits("  ", 1)));
    if (name != kModelExport.config && name != kAdapterExport.config &&
        !IsExportedBesideConfig(name)) {
      name = kChecksums;
    }
    const auto file = MapForReading(folder / name);
    if (MayPass(file.status())) return file.status();
    const bool is_whole = file.ok() && FormatHash(HashBytes((*file)->bytes())) == hash;
    (is_whole ? checked.whole : checked.changed).push_back(name);
  }
  return checked;
}

bool HoldsText(const fs::path& path, std::string_view text) {
  const absl::StatusOr<std::string> held = ReadFile(path, text.size());
  return held.ok() && *held == text;
}

absl::StatusOr<bool> AreSealedWeights(const fs::path& path) {
  const absl::StatusOr<WeightsFile> file = WeightsFile::Map(path);
  if (MayPass(file.status())) return file.status();
  return file.ok() && file->metadata.contains(kWeightsSeal) && file->Verify().ok();
}

absl::Status MakeExportFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  return error ? FileError(error, "cannot create " + folder.string()) : absl::OkStatus();
}

absl::Status RemoveExportedFile(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  return error ? FileError(error, "cannot remove " + path.string()) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExportFolder> ExportFolder::Open(const fs::path& path, ExportKind kind, Warn warn) {
  LS_TRY(MakeExportFolder(path));
  ExportFolder folder;
  folder.path_ = path;
  folder.kind_ = kind;
  folder.warn_ = std::move(warn);
  // A file system that has no such locks leaves the folder unguarded.
  folder.lock_ = Fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  flock(folder.lock_.get(), LOCK_EX);
  if (!IsOurExport(path, kind) && (IsTaken(path / kind.config) || IsTaken(path / kind.weights)))
    return Invalid("it holds a model that no run wrote; move that away");
  LS_TRY_ASSIGN(const CheckedFiles checked, CheckFiles(path));
  for (const std::string& name : checked.changed) LS_TRY(folder.SetAside(name));
  return folder;
}

Strings ExportFolder::ListedFiles() const { return ListedIn(path_); }

// The user may have made the change, so the file is kept.
absl::Status ExportFolder::SetAside(const std::string& name) const {
  const std::string file = path_ / name;
  if (!IsTaken(file)) return absl::OkStatus();
  std::string aside = absl::StrCat(file, CheckpointDirectory::kSetAside);
  for (int number = 2; IsTaken(aside); ++number)
    aside = absl::StrCat(file, ".", number, CheckpointDirectory::kSetAside);
  LS_TRY(PublishFile(file, aside));
  warn_(absl::StrCat(file, " was not as it had been exported, and has been set aside as ",
                     fs::path(aside).filename().string()));
  return absl::OkStatus();
}

absl::Status ExportFolder::Discard(const std::string& name, bool is_ours) const {
  return is_ours ? RemoveExportedFile(path_ / name) : SetAside(name);
}

absl::Status ExportFolder::Replace(const Files& files, const Strings& outdated,
                                   WriteWeights write_weights) const {
  if (!IsOurExport(path_, kind_)) {
    for (const auto& [name, contents] : files) {
      if (IsTaken(path_ / name) && !HoldsText(path_ / name, contents))
        return Invalid("it holds a ", name, " that no run wrote; move that away");
    }
  }
  const fs::path draft = path_ / absl::StrCat(kind_.weights, kUnfinished);
  absl::Status status = write_weights(draft);
  if (status.ok()) status = SwapFiles(files, outdated);
  // The weights come last, and so vouch for the rest.
  if (status.ok()) status = PublishFile(draft, path_ / kind_.weights);
  if (!status.ok()) RemoveExportedFile(draft).IgnoreError();
  return status;
}

absl::Status ExportFolder::SwapFiles(const Files& files, const Strings& outdated) const {
  LS_TRY_ASSIGN(const CheckedFiles checked, CheckFiles(path_));
  const auto is_whole = [&](const std::string& name) {
    return std::ranges::count(checked.whole, name) > 0;
  };
  LS_TRY_ASSIGN(const bool are_sealed, AreSealedWeights(path_ / kind_.weights));
  LS_TRY(Discard(kind_.weights, are_sealed));
  for (const std::string& name : outdated) LS_TRY(Discard(name, is_whole(name)));
  std::string checksums;
  for (const auto& [name, contents] : files) {
    LS_TRY(Discard(name, is_whole(name) || HoldsText(path_ / name, contents)));
    absl::StrAppend(&checksums, FormatHash(HashBytes(contents)), "  ", name, "\n");
  }
  LS_TRY(ReplaceFile(path_ / kChecksums, checksums, kUnfinished));
  for (const auto& [name, contents] : files) {
    LS_TRY(MakeExportFolder((path_ / name).parent_path()));
    LS_TRY(ReplaceFile(path_ / name, contents, kUnfinished));
  }
  return absl::OkStatus();
}

// The user may have removed the checksums. The mark is found even in a config that has been edited
// into invalid JSON. PEFT warns of a key that it does not know, so an adapter goes by its seal.
bool IsOurExport(const fs::path& folder, ExportKind kind) {
  if (Exists(folder / kChecksums)) return true;
  if (std::string_view(kind.config) == kModelExport.config)
    return absl::StrContains(ReadFile(folder / kind.config, kMaxListBytes).value_or(""),
                             kExportMark);
  const absl::StatusOr<WeightsFile> weights = WeightsFile::Map(folder / kind.weights);
  return weights.ok() && weights->metadata.contains(kWeightsSeal);
}

absl::Status VerifyExport(const fs::path& folder, std::string_view only) {
  LS_TRY_ASSIGN(const CheckedFiles checked, CheckFiles(folder));
  for (const std::string& name : checked.changed) {
    if (!only.empty() && name != only) continue;
    return Invalid((folder / name).string(), " has changed since it was exported; export it again ",
                   "or resume its run or, if you meant the change, remove ",
                   (folder / kChecksums).string());
  }
  return absl::OkStatus();
}

absl::Status RemoveExport(const fs::path& folder, ExportKind kind) {
  if (!IsOurExport(folder, kind)) return absl::OkStatus();
  // The list keeps the folder ours until all else has gone.
  if (!Exists(folder / kChecksums)) LS_TRY(WriteFileDurably(folder / kChecksums, ""));
  Strings names = ListedIn(folder);
  names.insert(names.end(), {kind.weights, kind.config, kChecksums});
  for (const std::string& name : names) {
    LS_TRY(RemoveExportedFile(folder / absl::StrCat(name, kUnfinished)));
    LS_TRY(RemoveExportedFile(folder / name));
  }
  for (const fs::path& emptied : {folder / "additional_chat_templates", folder}) {
    // This fails, harmlessly, if the user has files there.
    if (std::error_code ignored; !fs::is_symlink(emptied, ignored)) fs::remove(emptied, ignored);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
