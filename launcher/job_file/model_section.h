#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_MODEL_SECTION_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_MODEL_SECTION_H_

#include "core/plugin/registry.h"
#include "core/train/job.h"
#include "launcher/job_file/section.h"

namespace lockstep {

// The job's data must have been read. It gains a pretrained model's defaults for images.
absl::Status ReadModel(const Registry& registry, const Section& root, Job& job);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_MODEL_SECTION_H_
