// Names on the Hugging Face Hub, which a job may give in place of folders. Nothing here reaches the
// Hub; launcher/preflight/hub.h does that.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_HUB_NAME_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_HUB_NAME_H_

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/job_file/section.h"

namespace lockstep {

// It is written NAME[@BRANCH][@COMMIT]. A name with a commit is pinned: it stands for the same
// files for ever, and is never taken for a path.
struct HubName {
  std::string name;    // Such as "Qwen/Qwen3-0.6B".
  std::string branch;  // A branch or a tag. Empty for the main branch.
  std::string commit;  // 40 hexadecimal digits, or empty.

  static std::optional<HubName> Parse(std::string_view text);
  static std::optional<HubName> ParsePinned(std::string_view text);
  // The inverse of Folder, for messages and for files that go to other machines.
  static std::optional<HubName> OfFolder(const std::filesystem::path& folder);

  std::string Format() const;
  // Where huggingface_hub keeps the files of a pinned name, whether or not it has them yet.
  std::filesystem::path Folder() const;
};

// huggingface_hub's cache, by its own variables.
std::filesystem::path HubCache();

// Gives the pinned name of a folder of that cache, and any other folder's path.
std::string DescribeFolder(const std::string& folder);

// Gives the folder that `key` stands for, or an empty string if the key is absent. A pinned name
// stays as it is in the section, and any other value becomes an absolute path.
absl::StatusOr<std::string> ReadFolder(const Section& section, const std::string& key);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_HUB_NAME_H_
