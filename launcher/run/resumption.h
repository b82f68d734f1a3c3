#ifndef LOCKSTEP_LAUNCHER_RUN_RESUMPTION_H_
#define LOCKSTEP_LAUNCHER_RUN_RESUMPTION_H_

#include <optional>

#include "core/train/job_plan.h"
#include "launcher/job_file/changes.h"
#include "launcher/job_file/job_file.h"
#include "launcher/run/run_folder.h"

namespace lockstep {

// Resolves the job that a run has stored, with the defaults of keys that are newer than its text.
absl::StatusOr<YamlNode> ResolveEarlierJob(const Registry& registry, const std::string& text,
                                           const std::string& source);

// What --resume finds in a run folder, and whether a job can go on from it. It changes nothing
// there, and every error is the user's to fix.
class Resumption {
 public:
  // Refuses a changed model. Makes `file` start where the checkpoint ends, with the run's own data
  // record.
  static absl::StatusOr<Resumption> Find(const Registry& registry, const RunFolder& folder,
                                         JobFile& file);

  Resumption() = default;  // There is nothing to resume.

  // Refuses changed data, and a state or a length that does not fit.
  absl::Status Check(const JobPlan& plan,
                     const std::map<std::string, std::string>& fingerprints) const;

  const std::optional<Checkpoint>& checkpoint() const { return search_.newest; }
  const std::vector<CheckpointDirectory::Damage>& damaged() const { return search_.damaged; }
  // Whether the folder already holds this job's final model.
  bool IsFinished(const JobPlan& plan) const;
  // Gives what the user should know about how the job has changed.
  Strings Notes(const JobPlan& plan) const;

 private:
  absl::Status CompareJobs(const Registry& registry, const std::string& earlier_text,
                           JobFile& file);
  void KeepRecord(DataSpec& data) const;
  absl::Status Refuse(const Change& change) const;

  std::filesystem::path folder_;
  CheckpointDirectory::Search search_;
  std::shared_ptr<const Mapping> final_model_;
  bool has_its_length_ = false;  // The job is as long as the one that made the final model.
  std::vector<Change> changes_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_RESUMPTION_H_
