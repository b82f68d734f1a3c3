#include "backends/host/host_backend.h"

#include "backends/host/shared_memory_communicator.h"
#include "backends/host/tcp_communicator.h"

namespace lockstep {

void RegisterHostBackend(Registry& registry) {
  registry.Add("host", CommunicatorDef{20, [](Rendezvous& rendezvous, Device&, LinkTap* tap) {
                                         return host::ConnectSharedMemory(rendezvous, tap);
                                       }});
  registry.Add("tcp", CommunicatorDef{10, [](Rendezvous& rendezvous, Device&, LinkTap* tap) {
                                        return host::ConnectTcp(rendezvous, tap);
                                      }});
}

}  // namespace lockstep
