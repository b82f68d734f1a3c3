#include "launcher/run/folder_share.h"

#include "core/base/file.h"
#include "core/base/passing_error.h"
#include "launcher/run/names.h"

namespace fs = std::filesystem;

namespace lockstep {
namespace {

constexpr const char* kClaim = "keeper";

}  // namespace

bool FolderShare::IsMarked(const fs::path& folder) { return Exists(folder / run_file::kMachines); }

FolderShare::FolderShare(const fs::path& folder) : marks_(folder / run_file::kMachines) {}

FolderShare::~FolderShare() {
  std::error_code ignored;
  fs::remove(MarkOf(assignment_.node), ignored);
  fs::remove(marks_, ignored);  // This succeeds only if no other mark is left.
}

absl::Status FolderShare::Mark(const NodeAssignment& assignment) {
  std::error_code error;
  fs::remove(MarkOf(std::exchange(assignment_, assignment).node), error);
  fs::create_directories(marks_, error);
  if (error)
    return FileError(error, "cannot create the folder " + marks_.parent_path().string(),
                     "; choose another --output");
  return WriteFileDurably(MarkOf(assignment.node), "");
}

const Member* FolderShare::KeeperIn(const decision::Formed& group) const {
  int64_t last = 0;
  for (const Member& member : group.members) {
    if (std::exchange(last, member.id.node) != member.id.node &&
        (last == assignment_.node || Exists(MarkOf(last))))
      return &member;
  }
  return nullptr;
}

bool FolderShare::is_shared() const {
  std::error_code ignored;
  const std::string prefix = absl::StrCat(assignment_.agreement.job_id, "-");
  for (const fs::path& mark : fs::directory_iterator(marks_, ignored)) {
    if (mark.filename().string().starts_with(prefix) && mark != MarkOf(assignment_.node))
      return true;
  }
  return false;
}

bool FolderShare::was_claimed() const {
  return ReadClaim().starts_with(absl::StrCat(assignment_.agreement.job_id, "-"));
}

absl::Status FolderShare::Claim() {
  claim_ = MarkOf(assignment_.node).filename();
  return WriteFileDurably(marks_ / kClaim, claim_);
}

absl::Status FolderShare::MarkAndClaim() {
  LS_TRY(Mark(NodeAssignment(assignment_)));
  return Claim();
}

bool FolderShare::holds_claim() const { return !claim_.empty() && ReadClaim() == claim_; }

void FolderShare::RemoveAllMarks() const {
  // The other machines remove their own marks meanwhile, and remove_all stops at one that is gone.
  std::error_code error;
  do {
    fs::remove_all(marks_, error);
  } while (error == std::errc::no_such_file_or_directory && Exists(marks_));
}

fs::path FolderShare::MarkOf(int64_t node) const {
  return marks_ / absl::StrCat(assignment_.agreement.job_id, "-", node);
}

std::string FolderShare::ReadClaim() const {
  return ReadFile(marks_ / kClaim, 1 << 10).value_or("");
}

}  // namespace lockstep
