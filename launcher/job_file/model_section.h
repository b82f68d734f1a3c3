#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_MODEL_SECTION_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_MODEL_SECTION_H_

#include "core/plugin/registry.h"
#include "core/train/job.h"
#include "launcher/job_file/section.h"

namespace lockstep {

// Call this after ReadData. It adds a pretrained model's image defaults to the job's data.
absl::Status ReadModel(const Registry& registry, const Section& root, Job& job);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_MODEL_SECTION_H_
