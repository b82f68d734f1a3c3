#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_DATA_SECTION_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_DATA_SECTION_H_

#include "core/data/data_spec.h"
#include "launcher/job_file/section.h"

namespace lockstep {

absl::Status ReadData(const Section& root, DataSpec& spec);

// The path of a run folder's data record, if it has one.
std::optional<std::string> RecordIn(const std::string& run_folder);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_DATA_SECTION_H_
