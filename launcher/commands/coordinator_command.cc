#include <iostream>

#include "core/cluster/rpc/coordinator.h"
#include "launcher/commands/commands.h"
#include "launcher/system/log.h"
#include "launcher/system/signals.h"

namespace lockstep {

ExitCode CoordinatorCommand(const std::string& listen, const ClusterFlags& flags) {
  const absl::StatusOr<HostPort> address = At("--listen", HostPort::Parse(listen));
  if (!address.ok()) return PrintSetupError(address.status());
  const absl::StatusOr<Access> access = ReadAccess(flags, *address);
  if (!access.ok()) return PrintSetupError(access.status());
  if (!access->authority.empty() && access->key.empty())
    return PrintSetupError(Invalid("TLS needs --tls-cert and --tls-key here"));
  absl::StatusOr<SignalWatch> signals = SignalWatch::Create();
  if (!signals.ok()) return PrintError(ExitCode::kFailed, signals.status());

  const auto coordinator = Coordinator::Serve({.listen = ListeningAddress(*address).ToString(),
                                               .access = *access,
                                               .log = [](const std::string& line) { Log(line); }});
  if (!coordinator.ok()) return PrintError(ExitCode::kFailed, coordinator.status());
  std::cout << "Listening on " << (*coordinator)->address() << "\n" << std::flush;
  while (signals->Wait(absl::Minutes(1)).empty()) {
  }
  return ExitCode::kDone;
}

}  // namespace lockstep
