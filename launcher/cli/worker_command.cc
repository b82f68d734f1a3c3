#include "launcher/cli/command_table.h"
#include "launcher/worker/worker.h"

namespace lockstep {

void AddWorkerCommand(CommandTable& table) {
  Command& command = table.Add("worker", "One rank, as the launcher starts it", {});
  auto& worker = command.Hold<WorkerOptions>();
  CLI::App& flags = *command.parser.group("");
  flags.add_option("--task", worker.task)->required();
  flags.add_option("--coordinator", worker.coordinator)->required();
  flags.add_option("--slot", worker.slot)->required();
  flags.add_option("--incarnation", worker.incarnation)->required();
  flags.add_option("--ranks", worker.ranks)->required();
  flags.add_option("--max-ranks", worker.max_ranks)->required();
  flags.add_option("--node", worker.node)->required();
  flags.add_option("--round", worker.round)->required();
  flags.add_option("--first-local-rank", worker.first_local_rank)->required();
  flags.add_flag("--in-cluster", worker.is_in_cluster);
  flags.add_flag("--remote-peers", worker.has_remote_peers);
  flags.add_flag("--came-late", worker.came_late);
  flags.add_flag("--departs", worker.departs);
  flags.add_option("--access", worker.access_descriptor)->required();
  flags.add_option("--line", worker.channel_descriptor)->required();
  flags.add_option("--threads", worker.threads)->required();
  flags.add_option("--device", worker.device)->required();
  flags.add_option("--communicator", worker.communicators)->required();
  flags.add_option("--job", worker.job_descriptor)->required();
  flags.add_option("--activity", worker.activity_descriptor)->required();
  flags.add_option("--file", worker.files);
  flags.add_option("--drill", worker.drills);
  flags.add_option("--collective", worker.bench.collective);
  flags.add_option("--size", worker.bench.sizes);
  flags.add_option("--iterations", worker.bench.iterations);
  flags.add_option("--warmups", worker.bench.warmups);
  flags.add_option("--folder", worker.folder);
  flags.add_option("--run", worker.run);
  flags.add_flag("--profile", worker.profiles);
  flags.add_option("--fingerprint", worker.fingerprints);
  flags.add_option("--start-steps", worker.start.steps);
  flags.add_option("--start-epoch", worker.start.epoch);
  flags.add_option("--start-samples", worker.start.samples);
  command.run = [&] {
    return RunWorker(command.registry, worker).ok() ? ExitCode::kDone : ExitCode::kFailed;
  };
}

}  // namespace lockstep
