#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_DATA_SECTION_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_DATA_SECTION_H_

#include "core/data/job_data.h"
#include "launcher/job_file/section.h"

namespace lockstep {

absl::Status ReadData(const Section& root, DataSpec& spec);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_DATA_SECTION_H_
