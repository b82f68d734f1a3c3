#ifndef LOCKSTEP_BACKENDS_HOST_HOST_BACKEND_H_
#define LOCKSTEP_BACKENDS_HOST_HOST_BACKEND_H_

#include "core/plugin/registry.h"

namespace lockstep {

// Adds the communicators for host memory: "host" (shared memory inside a machine, TCP between them)
// and "tcp". On one machine both add in rank order by default, so they give the same bits.
void RegisterHostBackend(Registry& registry);

}  // namespace lockstep

#endif  // LOCKSTEP_BACKENDS_HOST_HOST_BACKEND_H_
