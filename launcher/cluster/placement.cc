#include "launcher/cluster/placement.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "launcher/cluster/credentials.h"
#include "launcher/cluster/mpi.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

constexpr int kMaxNodes = 1 << 14;
constexpr const char* kToWorkAlone = "or --nodes 1 to make each a separate job";

std::string Variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

std::string FlagOr(const std::string& flag, const std::string& variable) {
  return flag.empty() ? Variable(variable) : flag;
}

absl::Status ParseNodes(const std::string& text, Placement& placement) {
  const std::vector<std::string_view> bounds = absl::StrSplit(text, absl::MaxSplits(':', 1));
  placement.is_elastic = bounds.size() == 2;
  if (absl::SimpleAtoi(bounds.front(), &placement.min_nodes) &&
      absl::SimpleAtoi(bounds.back(), &placement.max_nodes) && placement.min_nodes >= 1 &&
      placement.min_nodes <= placement.max_nodes && placement.max_nodes <= kMaxNodes) {
    return absl::OkStatus();
  }
  return Invalid("--nodes is '", text, "'; write N or MIN:MAX, as in 4 or 2:8, from 1 to ",
                 kMaxNodes);
}

absl::StatusOr<HostPort> ChooseCoordinator(const std::string& given, Placement& placement) {
  if (!given.empty()) {
    LS_TRY_ASSIGN(HostPort address, At("--coordinator", HostPort::Parse(given)));
    if (address.port != 0 && address.host != "0.0.0.0" && address.host != "::") return address;
    return Invalid("--coordinator: the other machines cannot find ", given,
                   "; give one machine's name or address, and a port");
  }
  if (!placement.task)
    return Invalid("--nodes needs --coordinator HOST:PORT, with one of the machines as HOST");
  HostPort address = placement.task->coordinator;
  if (address.host.empty() && placement.task->is_mpi()) address.host = FindFirstMpiHost();
  placement.follows_scheduler = true;
  if (!address.host.empty()) return address;
  return Invalid(placement.task->scheduler,
                 " does not say where its first task is; pass --coordinator HOST:PORT to join its "
                 "tasks, ",
                 kToWorkAlone);
}

// The first task is refused too, as it cannot tell whether there are others.
absl::Status RefuseUncounted(const ScheduledTask& task) {
  return Invalid(task.scheduler, " does not say how many tasks it has started; pass ",
                 task.coordinator.host.empty() ? "--nodes N and --coordinator HOST:PORT"
                                               : "--nodes N (or set LOCKSTEP_NODES)",
                 " to join them, ", kToWorkAlone);
}

}  // namespace

absl::StatusOr<Placement> FindPlacement(const ClusterFlags& flags) {
  Placement placement;
  std::string nodes = FlagOr(flags.nodes, "LOCKSTEP_NODES");
  const std::string coordinator = FlagOr(flags.coordinator, "LOCKSTEP_COORDINATOR");
  if (nodes != "1") {
    LS_TRY_ASSIGN(placement.task, FindTask(Variable, [] { return FullNameOf(HostName()); }));
  }
  if (nodes.empty() && placement.task) nodes = placement.task->count;
  if (nodes.empty() && !coordinator.empty())
    return Invalid("--coordinator needs --nodes, the number of machines");
  if (nodes.empty() && placement.task) return RefuseUncounted(*placement.task);
  if (!nodes.empty()) LS_TRY(ParseNodes(nodes, placement));
  if (placement.max_nodes == 1 && coordinator.empty()) {
    unsetenv("LOCKSTEP_TOKEN");
    placement.access.token = FreshToken();
    return placement;
  }
  LS_TRY_ASSIGN(placement.coordinator, ChooseCoordinator(coordinator, placement));
  if (placement.task && !placement.task->is_numbered) placement.task.reset();
  LS_TRY_ASSIGN(placement.access, ReadAccess(flags));
  return placement;
}

}  // namespace lockstep
