#include "launcher/cli/flags.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "launcher/job_file/devices.h"
#include "launcher/job_file/schema.h"
#include "launcher/job_file/values.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

constexpr const char* kClusterGroup = "Several machines";

// An empty value, as from an unset shell variable, must not quietly mean the default.
std::string NotEmpty(const std::string& value) { return value.empty() ? "the value is empty" : ""; }

// The shell leaves the ~ in --output=~/run alone.
std::string Expanded(const std::string& path) {
  return path.starts_with('~') ? ExpandPath(path).value_or(path) : path;
}

// The code that reads the variable would take its default in place of a bad value.
absl::Status CheckTimeout(const char* variable) {
  const char* text = std::getenv(variable);
  double seconds = 0;
  if (text == nullptr || *text == '\0' ||
      (absl::SimpleAtod(text, &seconds) && seconds > 0 && std::isfinite(seconds))) {
    return absl::OkStatus();
  }
  return Invalid(variable, " is '", text,
                 "'; set it to a number of seconds above 0, as in 60, or unset it");
}

absl::Status CheckTimeouts() {
  LS_TRY(CheckTimeout("LOCKSTEP_LINK_TIMEOUT"));
  return CheckTimeout("LOCKSTEP_SAVE_TIMEOUT");
}

void AddDeviceFlag(Command& command, JobOptions& job) {
  const Registry& registry = command.registry;
  command
      .completions[AddText(command, "--device", "NAME", job.device, "Replaces the job's device")] =
      [&] { return ChoicesWithBundled(registry).devices; };
}

void AddSetFlag(Command& command, JobOptions& job) {
  const Registry& registry = command.registry;
  command.completions[AddRepeatable(command, "--set", "KEY=VALUE", job.settings,
                                    "Changes a key of the job, as in --set train.epochs=5")] = [&] {
    Strings keys = DottedKeys(registry);
    for (std::string& key : keys) key += '=';
    return keys;
  };
}

}  // namespace

CLI::Option* AddText(Command& command, const std::string& flag, const std::string& value_name,
                     std::string& value, const std::string& purpose) {
  return command.parser.add_option(flag, value, purpose)->check(NotEmpty)->option_text(value_name);
}

CLI::Option* AddPath(Command& command, const std::string& flag, const std::string& value_name,
                     std::string& path, const std::string& purpose) {
  return AddText(command, flag, value_name, path, purpose)->transform(Expanded);
}

CLI::Option* AddRepeatable(Command& command, const std::string& flag, const std::string& value_name,
                           Strings& values, const std::string& purpose) {
  return command.parser
      .add_option_function<std::string>(
          flag, [&values](const std::string& value) { values.push_back(value); }, purpose)
      ->trigger_on_parse()
      ->option_text(value_name);
}

JobOptions& AddJobOnRanks(Command& command) {
  JobOptions& job = AddRankFlags(command);
  AddText(command, "JOB", " ", job.job, "A job file or a run folder")->required();
  return job;
}

JobOptions& AddRankFlags(Command& command) {
  auto& job = command.Hold<JobOptions>();
  command.parser
      .add_option("-n", job.ranks, "Ranks on this machine (default: one per device, else per core)")
      ->check(CLI::Range(1, kMaxLocalRanks))
      ->option_text("RANKS");
  AddDeviceFlag(command, job);
  AddSetFlag(command, job);
  command.preparations.emplace_back(CheckTimeouts);
  return job;
}

JobOptions& AddStoredModel(Command& command) {
  auto& job = command.Hold<JobOptions>();
  AddText(command, "RUN_DIR", " ", job.job, "A run folder")->required();
  AddText(command, "--weights", "FILE", job.weights, "Default: the run's best, or its last");
  AddSetFlag(command, job);
  return job;
}

JobOptions& AddFinishedModel(Command& command) {
  JobOptions& job = AddStoredModel(command);
  AddDeviceFlag(command, job);
  return job;
}

void AddLaunchFlags(Command& command, JobOptions& job) {
  AddRepeatable(command, "--drill", "FAULT", job.drills,
                "Injects a fault, as in zero-link:from=0,to=1");
  auto& flags = command.Hold<ClusterFlags>();
  AddText(command, "--nodes", "N|MIN:MAX", flags.nodes,
          "How many machines run this command; with a range, they may come and go")
      ->group(kClusterGroup);
  AddText(command, "--coordinator", "HOST:PORT", flags.coordinator,
          "One of them, or where `lockstep coordinator` listens")
      ->group(kClusterGroup);
  AddAccessFlags(command, flags);
  command.preparations.emplace_back([&]() -> absl::Status {
    LS_TRY_ASSIGN(job.placement, FindPlacement(flags));
    if (job.placement.is_quiet()) DiscardStandardOutput();
    return absl::OkStatus();
  });
}

void AddAccessFlags(Command& command, ClusterFlags& flags) {
  const auto add = [&](const char* flag, std::string& path, const char* purpose) {
    AddPath(command, flag, "FILE", path, purpose)->group(kClusterGroup);
  };
  add("--token-file", flags.token_file,
      "The job's shared secret (default: LOCKSTEP_TOKEN, or your own)");
  command.parser.add_flag("--insecure", flags.insecure, "Let anyone in, and encrypt nothing")
      ->group(kClusterGroup);
  add("--tls-cert", flags.tls_cert, "Your own certificate for the coordinator");
  add("--tls-key", flags.tls_key, "Its private key");
  add("--tls-ca", flags.tls_ca, "Who has signed it (default: the certificate itself)");
}

}  // namespace lockstep
