#include "launcher/run/state_dict.h"

#include <unistd.h>

#include "core/state/weights_file.h"
#include "launcher/run/export_folder.h"

namespace lockstep {

absl::Status WriteStateDict(const std::filesystem::path& path, TensorSources tensors,
                            Metadata metadata) {
  if (IsTaken(path) && !IsOurStateDict(path))
    return Invalid("it is a file that no export wrote; move it away, or choose another --output");
  metadata[kExportMark] = "state_dict";
  LS_TRY_ASSIGN(const WeightsFile file, Sealed(std::move(tensors), std::move(metadata)));
  const std::string draft = path.string() + run_file::DraftSuffix(getpid());
  absl::Status status = WriteWeightsFile(draft, file);
  if (status.ok()) status = PublishFile(draft, path);
  unlink(draft.c_str());
  return status;
}

bool IsOurStateDict(const std::filesystem::path& path) {
  const absl::StatusOr<WeightsFile> file = WeightsFile::Map(path);
  return file.ok() && file->metadata.contains(kExportMark);
}

}  // namespace lockstep
