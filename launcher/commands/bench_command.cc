#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/resources.h"
#include "core/base/text.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/without_folder.h"
#include "launcher/preflight/facts.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

absl::StatusOr<BenchPlan> PlanBench(const BenchOptions& options, int ranks) {
  const Strings known = {"all_reduce", "broadcast", "all_gather", "all_to_all"};
  if (std::ranges::count(known, options.collective) == 0) {
    return Invalid("unknown collective '", options.collective, "'; ",
                   Suggest(options.collective, known));
  }
  // If only one bound is given, the other's default moves as needed to keep the range valid.
  const int64_t least =
      options.min_bytes.value_or(std::min<int64_t>(8, options.max_bytes.value_or(8)));
  const int64_t most = options.max_bytes.value_or(std::max<int64_t>(least, 32 << 20));
  if (least > most) return Invalid("-b is larger than -e; swap them");
  constexpr int kCopies = 3;  // The source, the target, and the one that is checked.
  if (static_cast<uint64_t>(most) > AvailableMemory() / kCopies / ranks) {
    return Invalid("-e ", FormatBytes(most), " on ", Plural(ranks, "rank"),
                   " needs more memory than the machine has; lower it");
  }
  BenchPlan plan = {options.collective, {}, options.iterations, options.warmups};
  for (int64_t bytes = least; bytes <= most; bytes *= options.factor) plan.sizes.push_back(bytes);
  return plan;
}

void PrintHeader(const std::string& collective, int ranks, const std::string& device,
                 const std::string& communicator) {
  constexpr const char* kColumns = "#%11s %12s %8s %6s %5s %11s %8s %8s %7s %11s\n";
  std::cout << "# " << collective << " on " << Plural(ranks, "rank") << " (" << device
            << ", communicator " << communicator << ")\n"
            << absl::StrFormat(kColumns, "size", "count", "type", "redop", "root", "time", "algbw",
                               "busbw", "#wrong", "skew")
            << absl::StrFormat(kColumns, "(B)", "(elements)", "", "", "", "(us)", "(GB/s)",
                               "(GB/s)", "", "(us)");
}

void PrintRow(const std::string& collective, const BenchResult& row) {
  std::cout << absl::StrFormat("%12d %12d %8s %6s %5d %11.2f %8.2f %8.2f %7d %11.2f\n", row.bytes,
                               row.count, "float", collective == "all_reduce" ? "sum" : "none",
                               collective == "broadcast" ? 0 : -1, 1e6 * row.seconds, row.algbw,
                               row.busbw, row.wrong, 1e6 * row.skew);
}

void PrintRowAsJson(const BenchResult& row) {
  const nlohmann::ordered_json fields = {
      {"bytes", row.bytes},     {"count", row.count},
      {"seconds", row.seconds}, {"skew", row.skew},
      {"algbw", row.algbw},     {"busbw", row.busbw},
      {"wrong", row.wrong},     {"communicator", row.communicator}};
  std::cout << fields.dump() << "\n";
}

}  // namespace

ExitCode BenchCommand(Registry& registry, JobOptions job, const BenchOptions& options) {
  if (!options.communicator.empty())
    job.settings.push_back("cluster.communicator=" + options.communicator);
  absl::StatusOr<CheckedSetup> setup = CheckSetup(registry, job);
  if (!setup.ok()) return PrintSetupError(setup.status());
  const absl::StatusOr<BenchPlan> plan = PlanBench(options, setup->ranks);
  if (!plan.ok()) return PrintError(ExitCode::kBadInput, plan.status());

  const std::string command =
      absl::StrCat("bench ", plan->collective, " of ", absl::StrJoin(plan->sizes, ","), " bytes, ",
                   plan->warmups, "+", plan->iterations, " times");
  const auto machine = JoinWithoutFolder(registry, JoinRequestOf(*setup, command), *setup);
  if (!machine.ok()) return PrintSetupError(machine.status());
  WorkerSpec spec = setup->MakeWorkerSpec(TaskKind::kBench);
  spec.worker.bench = *plan;
  bool has_header = false;
  int64_t wrong = 0;
  const absl::Status status = RunWithoutFolder(spec, **machine, [&](const Record& record) {
    const auto& row = std::get<BenchResult>(record);
    wrong += row.wrong;
    if (options.json) {
      PrintRowAsJson(row);
    } else {
      if (!std::exchange(has_header, true))
        PrintHeader(plan->collective, setup->agreement.ranks, setup->file.device, row.communicator);
      PrintRow(plan->collective, row);
    }
    std::cout.flush();
  });
  if (!status.ok()) return PrintError(ExitCode::kFailed, status);
  if (wrong == 0) return ExitCode::kDone;
  return PrintError(ExitCode::kFailed, absl::DataLossError(absl::StrCat(
                                           Plural(wrong, "element"),
                                           " came out wrong; `lockstep doctor` names the link")));
}

}  // namespace lockstep
