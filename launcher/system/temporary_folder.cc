#include "launcher/system/temporary_folder.h"

#include <cstdlib>
#include <string>

namespace lockstep {

absl::StatusOr<TemporaryFolder> TemporaryFolder::Create(const std::filesystem::path& parent) {
  std::string name = parent / ".lockstep-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    return SystemError("cannot create a folder in ", parent.string());
  TemporaryFolder folder;
  folder.path_ = name;
  return folder;
}

TemporaryFolder::~TemporaryFolder() {
  if (std::error_code ignored; !path_.empty()) std::filesystem::remove_all(path_, ignored);
}

}  // namespace lockstep
