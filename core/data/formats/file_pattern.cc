#include "core/data/formats/file_pattern.h"

#include <glob.h>

#include <algorithm>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "core/base/attrs.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxFiles = 25'000;  // Each is mapped, and Linux allows a process 65,530 maps.

// The folders at the start of a pattern may have brackets in their names.
std::string EscapeExistingFolders(const fs::path& pattern) {
  fs::path folder = pattern.parent_path();
  for (std::error_code ignored; folder.has_relative_path() && !fs::is_directory(folder, ignored);) {
    folder = folder.parent_path();
  }
  return absl::StrReplaceAll(folder.string(),
                             {{"\\", "\\\\"}, {"[", "\\["}, {"*", "\\*"}, {"?", "\\?"}}) +
         pattern.string().substr(folder.string().size());
}

}  // namespace

absl::Status ListFiles(const std::string& pattern, ByteSink add) {
  std::error_code ignored;
  if (fs::is_directory(pattern, ignored)) {
    return Invalid(pattern, " is a folder; name a file, or a pattern such as ",
                   (fs::path(pattern) / "train*").string());
  }
  if (fs::exists(pattern, ignored) || pattern.find_first_of("*?[") == std::string::npos) {
    return add(pattern);
  }
  glob_t found{};
  const absl::Cleanup release = [&] { globfree(&found); };
  glob(EscapeExistingFolders(pattern).c_str(), GLOB_NOSORT | GLOB_MARK, nullptr, &found);
  Strings paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::erase_if(paths, [](const std::string& path) { return path.ends_with('/'); });
  if (paths.empty()) {
    return Invalid("no file matches ", pattern, "; relative paths start at the current directory");
  }
  if (paths.size() > kMaxFiles) {
    return Invalid(pattern, " matches more than the limit of ", Plural(kMaxFiles, "file"),
                   "; join them into fewer");
  }
  std::ranges::sort(paths);
  for (const std::string& path : paths) LS_TRY(add(path));
  return absl::OkStatus();
}

}  // namespace lockstep
