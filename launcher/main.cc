// The command line.

#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "absl/log/initialize.h"
#include "core/base/text.h"
#include "launcher/builtins.h"
#include "launcher/commands.h"
#include "launcher/worker.h"

namespace lockstep {
namespace {

constexpr int kMaxLocalRanks = 512;

CLI::App* AddJobCommand(CLI::App& app, const std::string& name, const std::string& purpose,
                        JobOptions& job) {
  CLI::App* command = app.add_subcommand(name, purpose);
  command->add_option("JOB", job.job, "A job file or a run folder")->required();
  command->add_option("-n", job.ranks, "Ranks on this machine (default: one per available core)")
      ->check(CLI::Range(1, kMaxLocalRanks))
      ->option_text("RANKS");
  command->add_option("--device", job.device, "Replaces the job's device")->option_text("NAME");
  command
      ->add_option_function<std::string>(
          "--set", [&job](const std::string& setting) { job.settings.push_back(setting); },
          "Changes a key of the job, as in --set train.epochs=5")
      ->trigger_on_parse()
      ->option_text("KEY=VALUE");
  return command;
}

CLI::App* AddWorkerCommand(CLI::App& app, WorkerOptions& worker) {
  CLI::App* command = app.add_subcommand("worker")->group("");  // Hidden.
  command->add_option("--coordinator", worker.coordinator)->required();
  command->add_option("--slot", worker.slot)->required();
  command->add_option("--threads", worker.threads)->required();
  command->add_option("--job", worker.job_descriptor)->required();
  command->add_option("--file", worker.files);
  command->add_option("--model", worker.model_path);
  return command;
}

void PrepareProcess() {
  // A file that we open must not be taken for a standard stream that the caller closed.
  for (int descriptor = 0; descriptor <= STDERR_FILENO; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  // A closed pipe or a file-size limit becomes an error from write, not a silent death.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  absl::InitializeLog();
}

ExitCode Main(int argc, char** argv) {
  PrepareProcess();
  CLI::App app("Lockstep: data-parallel training from one YAML file.", "lockstep");
  app.require_subcommand(1);

  JobOptions job;
  TrainOptions train_options;
  CLI::App* train = AddJobCommand(app, "train", "Train a model", job);
  train->add_option("--output", train_options.output, "The run folder (default: runs/<job's name>)")
      ->option_text("DIR");
  train->add_flag("--overwrite", train_options.overwrite, "Replace the run in that folder");

  CLI::App* check =
      AddJobCommand(app, "check", "Check a job and its data; print layers, shapes and memory", job);

  EvalOptions eval_options;
  CLI::App* eval = AddJobCommand(app, "eval", "Evaluate weights on the job's data.eval", job);
  eval->add_option("--weights", eval_options.weights, "Default: the run's, or model.weights")
      ->option_text("FILE");
  eval->add_flag("--json", eval_options.json, "Print the result as one JSON object");

  WorkerOptions worker_options;
  AddWorkerCommand(app, worker_options);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    app.exit(help);
    return ExitCode::kDone;
  } catch (const CLI::ParseError& error) {
    if (app.get_subcommands().empty() && argc > 1 && argv[1][0] != '-') {
      return Complain(ExitCode::kBadInput,
                      Invalid("unknown command '", argv[1], "'; ",
                              Suggest(argv[1], Strings{"train", "check", "eval"})));
    }
    return Complain(ExitCode::kBadInput, Invalid(error.what(), "; see --help"));
  }

  const Registry registry = BuiltinRegistry();
  if (train->parsed()) return TrainCommand(registry, job, train_options);
  if (check->parsed()) return CheckCommand(registry, job);
  if (eval->parsed()) return EvalCommand(registry, job, eval_options);
  return RunWorker(registry, worker_options).ok() ? ExitCode::kDone : ExitCode::kFailed;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return static_cast<int>(lockstep::Main(argc, argv)); }
