#ifndef LOCKSTEP_BACKENDS_HOST_HOST_BACKEND_H_
#define LOCKSTEP_BACKENDS_HOST_HOST_BACKEND_H_

#include "core/plugin/registry.h"

namespace lockstep {

// Adds the communicators for host memory on one machine: "host" (shared memory) and "tcp". Both
// add contributions in rank order, so they give the same bits.
void RegisterHostBackend(Registry& registry);

}  // namespace lockstep

#endif  // LOCKSTEP_BACKENDS_HOST_HOST_BACKEND_H_
