#ifndef LOCKSTEP_LOCKSTEP_CHECKPOINT_FOLDER_H_
#define LOCKSTEP_LOCKSTEP_CHECKPOINT_FOLDER_H_

#include <memory>
#include <optional>
#include <string>

#include "core/train/save_retries.h"
#include "core/train/state_files.h"

namespace lockstep {

// The folder in which TrainOnThreads keeps its checkpoints. It is locked while this exists.
class CheckpointFolder : public StateFiles::Owner {
 public:
  // Makes the folder if need be. Refuses one that holds a run, unless it is to be resumed.
  static absl::StatusOr<std::unique_ptr<CheckpointFolder>> Open(const std::filesystem::path& path,
                                                                int64_t keep, bool resume);

  // Makes `job` start where the newest whole checkpoint ends, if there is one.
  void SetStart(Job& job) const;

  // Reads all the data, and refuses a job that cannot go on from that checkpoint. Call it before
  // training.
  absl::Status Admit(const JobPlan& plan);
  Provenance ProvenanceOn(const Device& device) const;

  // What the user should know about the state that was loaded.
  const Strings& notes() const { return notes_; }

  const OutputFolder& output() const { return output_; }
  // Makes an error that has ended the run name the folder that holds its checkpoints.
  absl::Status Explain(const absl::Status& error) const;

  absl::StatusOr<SaveStep> PlanSave(const SaveRequest& request) override;
  absl::Status Publish(const Draft& draft) override;
  absl::Status OnDamage(const CheckpointDirectory::Damage& damage) override;
  absl::Status OnLoad(int64_t /*step*/) override { return absl::OkStatus(); }
  absl::Status OnNote(const std::string& note) override;

 private:
  CheckpointFolder(OutputFolder output, int64_t keep);

  absl::Status CheckFits(const JobPlan& plan) const;
  void NoteChanges(const JobPlan& plan);
  void RemoveDrafts() const;
  absl::Status GiveFinalName(const Draft& draft);

  OutputFolder output_;
  SaveRetries retries_;
  const CheckpointDirectory directory_;
  const int64_t keep_;
  std::optional<Checkpoint> newest_;
  Provenance provenance_;
  Strings notes_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LOCKSTEP_CHECKPOINT_FOLDER_H_
