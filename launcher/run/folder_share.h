#ifndef LOCKSTEP_LAUNCHER_RUN_FOLDER_SHARE_H_
#define LOCKSTEP_LAUNCHER_RUN_FOLDER_SHARE_H_

#include <filesystem>
#include <optional>

#include "core/cluster/machine.h"

namespace lockstep {

// Finds out which of a job's machines see the same run folder, and which of those keeps it. Each
// leaves a mark there, since device numbers say nothing across a network file system.
class FolderShare {
 public:
  // Whether a job on several machines runs there, or was killed there.
  static bool IsMarked(const std::filesystem::path& folder);

  explicit FolderShare(const std::filesystem::path& folder);
  FolderShare(const FolderShare&) = delete;
  ~FolderShare();

  // Leaves this machine's mark. Call it before the workers start.
  absl::Status Mark(const NodeAssignment& assignment);

  int64_t node() const { return assignment_.node; }

  // Gives a worker of the group's first machine that sees this folder, or null if none sees it.
  const Member* KeeperIn(const decision::Formed& group) const;
  // Whether another machine of this job has left a mark.
  bool is_shared() const;

  // Whether any machine has kept the folder since the job was started.
  bool was_claimed() const;
  absl::Status Claim();
  // Does both again, in a folder that has lost the marks or never had them.
  absl::Status MarkAndClaim();
  // Gives false once another machine has claimed the folder.
  bool holds_claim() const;
  bool IsClaimedBy(int64_t node) const { return ReadClaim() == MarkOf(node).filename(); }

  // The keeper calls this when the job is over.
  void RemoveAllMarks() const;

 private:
  std::filesystem::path MarkOf(int64_t node) const;
  std::string ReadClaim() const;

  const std::filesystem::path marks_;
  NodeAssignment assignment_;
  std::string claim_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_FOLDER_SHARE_H_
