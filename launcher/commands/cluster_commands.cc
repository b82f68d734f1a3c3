// `lockstep coordinator` serves a coordinator, and `lockstep status` asks one.

#include <iostream>

#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "core/cluster/rpc/coordinator.h"
#include "core/cluster/rpc/coordinator_client.h"
#include "launcher/cluster/credentials.h"
#include "launcher/commands/commands.h"
#include "launcher/run/status.h"
#include "launcher/system/log.h"
#include "launcher/system/signals.h"
#include "launcher/system/table.h"

namespace lockstep {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(5);
constexpr absl::Duration kSuspectSilence = absl::Seconds(1);

// `token` is a local job's own, or else empty.
ExitCode PrintRanks(const std::string& address, const std::string& token,
                    const ClusterFlags& flags) {
  const absl::StatusOr<HostPort> place = At("--coordinator", HostPort::Parse(address));
  if (!place.ok()) return PrintSetupError(place.status());
  const absl::StatusOr<Access> access = token.empty() ? ReadAccess(flags) : Access{token};
  if (!access.ok()) return PrintSetupError(access.status());
  const auto ranks = QueryStatus(address, *access, kTimeout);
  if (!ranks.ok()) return PrintError(ExitCode::kFailed, ranks.status());
  if (ranks->empty()) {
    std::cout << "The workers are starting\n";
    return ExitCode::kDone;
  }
  std::vector<Strings> rows = {
      {"rank", "host", "pid", "device", "phase", "step", "state", "last collective"}};
  std::vector<int> waiting;
  std::vector<int> awaited;
  for (const auto& [member, status, silence] : *ranks) {
    const int rank = static_cast<int>(rows.size()) - 1;
    std::string state = status.waits_in.empty()                     ? "working"
                        : status.waits_in == status.last_collective ? "waiting"
                                                                    : "in " + status.waits_in;
    if (silence > kSuspectSilence)
      state = absl::StrFormat("silent for %.0f s", absl::ToDoubleSeconds(silence));
    (status.waits_in.empty() || silence > kSuspectSilence ? awaited : waiting).push_back(rank);
    rows.push_back({absl::StrCat(rank), member.id.host, absl::StrCat(member.pid), member.device,
                    status.phase, absl::StrCat(status.step), state, status.last_collective});
  }
  PrintTable(std::cout, rows);
  if (!waiting.empty() && !awaited.empty()) {
    std::cout << "\n"
              << NameRanks(waiting) << (waiting.size() == 1 ? " waits for " : " wait for ")
              << NameRanks(awaited) << "\n";
  }
  return ExitCode::kDone;
}

}  // namespace

ExitCode CoordinatorCommand(const std::string& listen, const ClusterFlags& flags) {
  const absl::StatusOr<HostPort> address = At("--listen", HostPort::Parse(listen));
  if (!address.ok()) return PrintSetupError(address.status());
  const absl::StatusOr<Access> access = ReadAccess(flags);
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

ExitCode StatusCommand(const std::string& folder, const ClusterFlags& flags) {
  if (folder.empty() == flags.coordinator.empty()) {
    return PrintError(ExitCode::kBadInput,
                      Invalid("name either a run folder or --coordinator HOST:PORT"));
  }
  if (!flags.coordinator.empty()) return PrintRanks(flags.coordinator, "", flags);
  const absl::StatusOr<RunStatus> status = RunStatus::Of(folder);
  if (!status.ok()) return PrintError(ExitCode::kBadInput, status.status());
  const std::optional<RunFolder::Contact>& contact = status->contact;
  const ExitCode code =
      contact ? PrintRanks(contact->address, contact->token, flags) : ExitCode::kDone;
  if (!contact || code != ExitCode::kDone) std::cout << status->summary << "\n";
  return code;
}

}  // namespace lockstep
