#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_REFERENCE_CHECK_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_REFERENCE_CHECK_H_

#include "launcher/preflight/preflight.h"

namespace lockstep {

// Whether the model is a graph whose folder still has the reference batch and its weights.
bool HasReferenceBatch(const ModelSpec& model);

// Runs CheckReferenceBatch on the setup's kind of device. A forked process does that, so that no
// driver or thread pool starts in the launcher.
absl::Status RepeatReferenceBatch(const Registry& registry, const CheckedSetup& setup,
                                  const ModelSpec& model);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_REFERENCE_CHECK_H_
