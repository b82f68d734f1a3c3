#include <array>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "launcher/commands/attention_probe.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/without_folder.h"
#include "launcher/preflight/facts.h"
#include "launcher/preflight/limits.h"
#include "launcher/supervisor/trials.h"
#include "launcher/system/table.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

struct Diagnosis {
  const CheckedSetup& setup;
  std::vector<Limit> limits;
  std::vector<LinkResult> links;

  bool HasBadLink(const std::string& communicator = "") const {
    return std::ranges::any_of(links, [&](const LinkResult& link) {
      return link.is_bad() && (communicator.empty() || link.communicator == communicator);
    });
  }

  bool Works(const std::string& communicator) const {
    return !HasBadLink(communicator) && std::ranges::any_of(links, [&](const LinkResult& link) {
      return link.verdict == LinkResult::Verdict::kOk && link.communicator == communicator;
    });
  }

  Strings Advice() const {
    if (!HasBadLink()) return {};
    const Strings& ladder = setup.file.communicators;
    const auto sound =
        std::ranges::find_if(ladder, [&](const std::string& name) { return Works(name); });
    Strings advice = {
        sound != ladder.end()
            ? "Lockstep trains correctly here on communicator " + *sound +
                  ", which `auto` takes by itself. Other programs may get wrong data with no error."
            : "None of these communicators is sound, so do not train on them."};
    const Strings& specific = setup.inventory.advice_for_bad_links;
    advice.insert(advice.end(), specific.begin(), specific.end());
    const auto has_wrong_data = [](const LinkResult& link) {
      return link.verdict == LinkResult::Verdict::kWrongData;
    };
    if (specific.empty() && std::ranges::any_of(links, has_wrong_data))
      advice.emplace_back(
          "Wrong data between processes points to the memory or the kernel: run a memory test, and "
          "read `dmesg`.");
    return advice;
  }
};

Strings DescribeDevices(const Inventory& inventory) {
  Strings devices = inventory.devices;
  for (size_t i = 0; i < std::min(devices.size(), inventory.details.size()); ++i)
    absl::StrAppend(&devices[i], ", ", inventory.details[i]);
  return devices;
}

const char* VerdictName(const LinkResult& link) {
  constexpr std::array kNames = {"ok", "bad", "bad", "unsupported", "untested"};
  return kNames.at(static_cast<size_t>(link.verdict));
}

Json LinkAsJson(const LinkResult& link) {
  Json fields = {{"communicator", link.communicator},
                 {"from", link.from},
                 {"to", link.to},
                 {"from_device", link.from_device},
                 {"to_device", link.to_device}};
  if (!link.from_host.empty()) {
    fields["from_host"] = link.from_host;
    fields["to_host"] = link.to_host;
  }
  fields["verdict"] = VerdictName(link);
  if (link.is_bad() || !link.detail.empty()) fields["detail"] = link.detail;
  // Six digits say all that one timing can.
  if (double speed = 0; link.verdict == LinkResult::Verdict::kOk &&
                        absl::SimpleAtod(absl::StrCat(link.gb_per_second), &speed))
    fields["gb_per_second"] = speed;
  return fields;
}

// A communicator that hangs or crashes its processes has no sound link.
void CondemnLinks(const CheckedSetup& setup, const std::string& communicator,
                  const absl::Status& why, std::vector<LinkResult>& links) {
  const Strings devices = DescribeDevices(setup.inventory);
  const auto device = [&](int rank) {
    return devices.empty() ? setup.file.device : devices[rank % devices.size()];
  };
  for (int from = 0; from < setup.agreement.ranks; ++from) {
    for (int to = 0; to < setup.agreement.ranks; ++to) {
      if (from == to) continue;
      links.push_back({.communicator = communicator,
                       .from = from,
                       .to = to,
                       .from_device = device(from),
                       .to_device = device(to),
                       .verdict = LinkResult::Verdict::kFailed,
                       .detail = std::string(why.message())});
    }
  }
}

absl::Status ExamineLinks(const CheckedSetup& setup, Machine& machine,
                          std::vector<LinkResult>& links) {
  const auto add = [&](const Record& record) { links.push_back(std::get<LinkResult>(record)); };
  WorkerSpec rest = setup.MakeWorkerSpec(TaskKind::kDoctor);
  for (const std::string& name : setup.need_own_process) {
    std::erase(rest.worker.communicators, name);
    WorkerSpec alone = rest;
    alone.worker.communicators = {name};
    alone.timeout = TrialTimeout();
    const size_t known = links.size();
    absl::Status status = RunWithoutFolder(alone, machine, add);
    if (absl::IsCancelled(status) || absl::IsResourceExhausted(status)) return status;
    if (links.size() == known) CondemnLinks(setup, name, status, links);
  }
  return rest.worker.communicators.empty() ? absl::OkStatus()
                                           : RunWithoutFolder(rest, machine, add);
}

void PrintJson(const Diagnosis& diagnosis) {
  const Inventory& inventory = diagnosis.setup.inventory;
  Json limits = Json::array();
  for (const auto& [name, value, advice] : diagnosis.limits)
    limits.push_back({{"name", name}, {"value", value}, {"advice", advice}});
  Json links = Json::array();
  for (const LinkResult& link : diagnosis.links) links.push_back(LinkAsJson(link));
  Json facts = Json::object();
  for (const auto& [name, value] : inventory.facts) facts[name] = value;
  std::cout << Json{{"verdict", diagnosis.HasBadLink() ? "bad" : "ok"},
                    {"device", diagnosis.setup.file.device},
                    {"ranks", diagnosis.setup.agreement.ranks},
                    {"devices", DescribeDevices(inventory)},
                    {"topology", inventory.topology},
                    {"facts", facts},
                    {"links", links},
                    {"limits", limits},
                    {"advice", diagnosis.Advice()}}
                   .dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace)
            << "\n";
}

// Gives a table with numbered rows and columns, and a dash in each cell.
std::vector<Strings> Matrix(size_t size) {
  std::vector<Strings> rows(size + 1, Strings(size + 1, "-"));
  for (size_t i = 0; i <= size; ++i) rows[0][i] = rows[i][0] = i == 0 ? "" : absl::StrCat(i - 1);
  return rows;
}

void PrintDevices(const CheckedSetup& setup) {
  const Inventory& inventory = setup.inventory;
  std::cout << "Devices (" << setup.file.device << ", " << Plural(setup.agreement.ranks, "rank")
            << ")\n";
  std::vector<Strings> rows;
  rows.reserve(inventory.devices.size());
  for (const std::string& device : DescribeDevices(inventory))
    rows.push_back({absl::StrCat(rows.size()), device});
  for (const auto& [name, value] : inventory.facts) rows.push_back({name, value});
  if (inventory.devices.empty())
    rows.push_back({setup.agreement.machines > 1
                        ? "each machine's ranks share its processor and memory"
                        : "all ranks share this machine's processor and memory"});
  PrintTable(std::cout, rows, SIZE_MAX, "  ");
  if (inventory.topology.empty()) return;
  std::cout << "\nTopology\n";
  rows = Matrix(inventory.topology.size());
  for (size_t i = 0; i < inventory.topology.size(); ++i)
    std::ranges::copy(inventory.topology[i], rows[i + 1].begin() + 1);
  PrintTable(std::cout, rows, 1, "  ");
}

void PrintMachines(const Diagnosis& diagnosis) {
  std::map<std::string, std::set<int>> machines;
  for (const LinkResult& link : diagnosis.links) {
    if (!link.from_host.empty()) machines[link.from_host].insert(link.from);
  }
  if (machines.size() < 2) return;
  std::cout << "\nMachines (the devices and limits are those of " << HostName() << ")\n";
  std::vector<Strings> rows;
  rows.reserve(machines.size());
  for (const auto& [host, ranks] : machines)
    rows.push_back({host, NameRanks(std::vector(ranks.begin(), ranks.end()))});
  PrintTable(std::cout, rows, SIZE_MAX, "  ");
}

void PrintLinks(const Diagnosis& diagnosis, const std::string& communicator) {
  std::cout << "\nLinks of communicator " << communicator
            << ", from the row's rank to the column's\n";
  std::vector<Strings> rows = Matrix(diagnosis.setup.agreement.ranks);
  Strings faults;
  for (const LinkResult& link : diagnosis.links) {
    if (link.communicator != communicator) continue;
    rows[link.from + 1][link.to + 1] = link.verdict == LinkResult::Verdict::kOk
                                           ? absl::StrFormat("ok %.1f GB/s", link.gb_per_second)
                                           : VerdictName(link);
    if (!link.is_bad()) continue;
    faults.push_back(absl::StrFormat("bad: from rank %d (%s) to rank %d (%s): %s", link.from,
                                     link.from_device, link.to, link.to_device, link.detail));
  }
  PrintTable(std::cout, rows, 1, "  ");
  for (const std::string& fault : faults) std::cout << "  " << fault << "\n";
}

void PrintText(const Diagnosis& diagnosis) {
  PrintDevices(diagnosis.setup);
  PrintMachines(diagnosis);
  for (const std::string& name : diagnosis.setup.file.communicators) PrintLinks(diagnosis, name);
  std::cout << "\nLimits\n";
  std::vector<Strings> rows;
  rows.reserve(diagnosis.limits.size());
  for (const auto& [name, value, advice] : diagnosis.limits) rows.push_back({name, value, advice});
  PrintTable(std::cout, rows, SIZE_MAX, "  ");
  std::cout << (diagnosis.HasBadLink() ? "\nVerdict: a link is bad\n"
                                       : "\nVerdict: every link is sound\n");
  for (const std::string& advice : diagnosis.Advice()) std::cout << "  - " << advice << "\n";
}

}  // namespace

ExitCode DoctorCommand(Registry& registry, const JobOptions& job, const DoctorOptions& options) {
  absl::StatusOr<CheckedSetup> setup = CheckSetup(registry, job);
  if (!setup.ok()) return PrintSetupError(setup.status());
  if (!setup->inventory.devices.empty())
    setup->inventory.facts.emplace_back("attention", ProbeAttention(registry, setup->file.device));
  const auto machine = JoinWithoutFolder(registry, JoinRequestOf(*setup, "doctor"), *setup);
  if (!machine.ok()) return PrintSetupError(machine.status());
  if (setup->agreement.ranks < 2)
    return PrintError(ExitCode::kBadInput, Invalid("a link needs two ranks; raise -n"));
  Diagnosis diagnosis = {*setup, FindLimits(setup->ranks)};
  const absl::Status status = ExamineLinks(*setup, **machine, diagnosis.links);
  if (!status.ok()) return PrintError(ExitCode::kFailed, status);
  if (std::ranges::all_of(diagnosis.links, [](const LinkResult& link) {
        return link.verdict == LinkResult::Verdict::kUnsupported;
      })) {
    return PrintError(ExitCode::kBadInput,
                      Invalid("communicator ", setup->file.communicators.front(),
                              " has no link between these ranks to test; use auto"));
  }
  options.json ? PrintJson(diagnosis) : PrintText(diagnosis);
  return diagnosis.HasBadLink() ? ExitCode::kFailed : ExitCode::kDone;
}

}  // namespace lockstep
