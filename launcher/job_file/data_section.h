#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_DATA_SECTION_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_DATA_SECTION_H_

#include "core/data/data_spec.h"
#include "launcher/job_file/section.h"

namespace lockstep {

absl::Status ReadData(const Section& root, DataSpec& spec);

// The path of a run folder's data record, if it has one.
std::optional<std::string> RecordIn(const std::string& run_folder);

// Sets what chats take from the rest of the job: the default sequence_length, by the family's
// `config`, and the target that the `loss` skips.
void SuitChatsToModel(const Attrs& config, const Attrs& loss, DataSpec& spec);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_DATA_SECTION_H_
