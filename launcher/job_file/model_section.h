#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_MODEL_SECTION_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_MODEL_SECTION_H_

#include "core/plugin/registry.h"
#include "core/train/model_spec.h"
#include "launcher/job_file/section.h"

namespace lockstep {

absl::Status ReadModel(const Registry& registry, const Section& root, ModelSpec& spec);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_MODEL_SECTION_H_
