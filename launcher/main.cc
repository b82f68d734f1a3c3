// The command line.

#include <CLI/CLI.hpp>

#include "core/base/text.h"
#include "launcher/builtins.h"
#include "launcher/commands.h"
#include "launcher/job_file/values.h"
#include "launcher/process.h"
#include "launcher/worker/worker.h"

namespace lockstep {
namespace {

constexpr int kMaxLocalRanks = 512;

// An empty value, as from an unset shell variable, must not quietly mean the default.
std::string NotEmpty(const std::string& value) { return value.empty() ? "the value is empty" : ""; }

// The shell leaves the ~ in --output=~/run alone.
std::string Expanded(const std::string& path) {
  return path.starts_with('~') ? ExpandPath(path).value_or(path) : path;
}

CLI::App* AddJobCommand(CLI::App& app, const std::string& name, const std::string& purpose,
                        JobOptions& job) {
  CLI::App* command = app.add_subcommand(name, purpose);
  command->add_option("JOB", job.job, "A job file or a run folder")->required()->check(NotEmpty);
  command->add_option("-n", job.ranks, "Ranks on this machine (default: one per available core)")
      ->check(CLI::Range(1, kMaxLocalRanks))
      ->option_text("RANKS");
  command->add_option("--device", job.device, "Replaces the job's device")
      ->check(NotEmpty)
      ->option_text("NAME");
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
  command->add_option("--incarnation", worker.incarnation)->required();
  command->add_option("--ranks", worker.ranks)->required();
  command->add_option("--threads", worker.threads)->required();
  command->add_option("--job", worker.job_descriptor)->required();
  command->add_option("--activity", worker.activity_descriptor)->required();
  command->add_option("--file", worker.files);
  command->add_option("--folder", worker.folder);
  command->add_option("--run", worker.run);
  command->add_option("--fingerprint", worker.fingerprints);
  command->add_option("--start-steps", worker.start.steps);
  command->add_option("--start-epoch", worker.start.epoch);
  command->add_option("--start-samples", worker.start.samples);
  return command;
}

ExitCode RunCommand(int argc, char** argv) {
  CLI::App app("Lockstep: data-parallel training from one YAML file.", "lockstep");
  app.require_subcommand(1);

  JobOptions job;
  TrainOptions train_options;
  CLI::App* train = AddJobCommand(app, "train", "Train a model", job);
  train->add_option("--output", train_options.output, "The run folder (default: runs/<job's name>)")
      ->check(NotEmpty)
      ->transform(Expanded)
      ->option_text("DIR");
  CLI::Option* resume =
      train->add_flag("--resume", train_options.resume,
                      "Go on from that folder's newest checkpoint, if it has one");
  train->add_flag("--overwrite", train_options.overwrite, "Replace the run in that folder")
      ->excludes(resume);

  CLI::App* check =
      AddJobCommand(app, "check", "Check a job and its data; print layers, shapes and memory", job);

  EvalOptions eval_options;
  CLI::App* eval = AddJobCommand(app, "eval", "Evaluate weights on the job's data.eval", job);
  eval->add_option("--weights", job.weights, "Default: the run's, or model.weights")
      ->check(NotEmpty)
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

ExitCode Main(int argc, char** argv) {
  PrepareProcess();
  try {
    const ExitCode code = RunCommand(argc, argv);
    if (std::cout.flush()) return code;
    return Complain(ExitCode::kFailed, SystemError("cannot write to standard output"));
  } catch (const std::exception& error) {  // The system refused memory or a thread.
    return Complain(ExitCode::kFailed, absl::InternalError(absl::StrCat(
                                           error.what(), "; check the limits in `ulimit -a`")));
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return static_cast<int>(lockstep::Main(argc, argv)); }
