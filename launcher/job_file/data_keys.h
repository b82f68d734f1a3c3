// The keys of `data` that keys.h does not list, as they depend on the form of a value.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_DATA_KEYS_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_DATA_KEYS_H_

#include "launcher/job_file/keys.h"

namespace lockstep {

// augment's random_resized_crop is a flag, or a map of these.
Keys ResizedCropKeys();

// Returns a source's keys for a loss that needs no targets.
Keys WithOptionalTargets(Keys keys);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_DATA_KEYS_H_
