#ifndef LOCKSTEP_LAUNCHER_RUN_FOLDER_SHARE_H_
#define LOCKSTEP_LAUNCHER_RUN_FOLDER_SHARE_H_

#include <filesystem>
#include <optional>

#include "core/cluster/machine.h"

namespace lockstep {

// Finds out which of a job's machines see the same run folder, and which of those keeps it. Each
// leaves a mark there, since locks and device numbers say nothing across a network file system.
class FolderShare {
 public:
  // Whether a job on several machines runs there, or was killed there.
  static bool IsMarked(const std::filesystem::path& folder);

  explicit FolderShare(const std::filesystem::path& folder);
  FolderShare(const FolderShare&) = delete;
  ~FolderShare();

  // Before the machine's workers start. It creates the folder.
  absl::Status Mark(const NodeAssignment& assignment);

  int64_t node() const { return assignment_.node; }

  // The group's first machine that sees this folder; null if it has none.
  const Member* KeeperIn(const decision::Formed& group) const;
  bool is_shared() const;

  // Whether any machine has kept the folder since the job was launched.
  bool was_claimed() const;
  absl::Status Claim();
  // False once another machine has taken over.
  bool holds_claim() const;

  // For the keeper, when the job is over.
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
