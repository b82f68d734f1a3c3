#ifndef LOCKSTEP_BACKENDS_HOST_TCP_COMMUNICATOR_H_
#define LOCKSTEP_BACKENDS_HOST_TCP_COMMUNICATOR_H_

#include <memory>

#include "core/collective/communicator.h"

namespace lockstep::host {

absl::StatusOr<std::unique_ptr<Communicator>> ConnectTcp(Rendezvous& rendezvous, LinkTap* tap);

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_TCP_COMMUNICATOR_H_
