// A folder that Lockstep writes for another program to load. Beside the weights, which hold their
// own checksum, it has small files and a list of their checksums.

#ifndef LOCKSTEP_LAUNCHER_RUN_EXPORT_FOLDER_H_
#define LOCKSTEP_LAUNCHER_RUN_EXPORT_FOLDER_H_

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "core/state/adapters.h"
#include "launcher/run/names.h"

namespace lockstep {

// The names of an export's two main files.
struct ExportKind {
  const char* config;
  const char* weights;
};
inline constexpr ExportKind kModelExport = {"config.json", run_file::kModel};
inline constexpr ExportKind kAdapterExport = {peft_file::kConfig, peft_file::kWeights};

inline constexpr const char* kImageProcessorFile = "preprocessor_config.json";

// A key of config.json that tells our folders apart. It lists the other small files.
inline constexpr const char* kExportMark = "lockstep_export";

class ExportFolder {
 public:
  using Warn = std::function<void(const std::string&)>;
  using Files =
      std::map<std::string, std::string>;  // Their contents, by their paths in the folder.
  using WriteWeights = absl::FunctionRef<absl::Status(const std::filesystem::path&)>;

  // Creates the folder if need be, waits for any other export into it, and sets aside the files
  // that have changed since the last one. Refuses a folder with somebody else's model.
  static absl::StatusOr<ExportFolder> Open(const std::filesystem::path& path, ExportKind kind,
                                           Warn warn);

  const std::filesystem::path& path() const { return path_; }
  void Warning(const std::string& text) const { warn_(text); }
  // The small files of the export that is there, other than its config.
  Strings ListedFiles() const;

  // Replaces the export with `files`, which include the config, and removes the `outdated` ones.
  // It deletes only what Lockstep can show that it wrote. If the weights cannot be written, the
  // earlier export stays, and at no moment do weights lie beside another export's files.
  absl::Status Replace(const Files& files, const Strings& outdated,
                       WriteWeights write_weights) const;

 private:
  ExportFolder() = default;
  absl::Status SetAside(const std::string& name) const;
  absl::Status Discard(const std::string& name, bool is_ours) const;
  absl::Status SwapFiles(const Files& files, const Strings& outdated) const;

  std::filesystem::path path_;
  ExportKind kind_ = kModelExport;
  Warn warn_;
  Fd lock_;
};

// Whether Lockstep has exported into the folder.
bool IsOurExport(const std::filesystem::path& folder, ExportKind kind);
// Refuses an export, wherever it now is, in which a file beside the weights has changed. Any other
// folder passes. If `only` names a file, no other counts.
absl::Status VerifyExport(const std::filesystem::path& folder, std::string_view only = "");
// Removes only the files of an export.
absl::Status RemoveExport(const std::filesystem::path& folder, ExportKind kind);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_EXPORT_FOLDER_H_
