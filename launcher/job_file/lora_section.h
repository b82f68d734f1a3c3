#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_LORA_SECTION_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_LORA_SECTION_H_

#include "core/model/model_spec.h"
#include "core/plugin/registry.h"
#include "launcher/job_file/section.h"

namespace lockstep {

// Refuses a PEFT folder that stands in the place of the model that it belongs to.
absl::Status CheckAdapterIsNotTheModel(const Section& model);

// Reads `lora` and `adapter` from the job's `model`, whose `type` must have been filled in. The
// resolved `lora` is complete, so a run's job.yaml needs no adapter_config.json.
absl::Status ReadLora(const Registry& registry, YamlNode& model, ModelSpec& spec);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_LORA_SECTION_H_
