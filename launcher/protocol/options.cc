#include "launcher/protocol/options.h"

#include "absl/strings/str_cat.h"

namespace lockstep {

std::string PackAccess(const Access& access) { return access.authority + '\0' + access.token; }

Access UnpackAccess(std::string_view packed) {
  const size_t end = packed.find('\0');
  return {.token = std::string(packed.substr(end + 1)),
          .authority = std::string(packed.substr(0, end))};
}

std::vector<std::string> WorkerArguments(const WorkerOptions& options) {
  std::vector<std::string> arguments = {"worker"};
  const auto add = [&](const char* flag, const auto&... values) {
    arguments.insert(arguments.end(), {flag, absl::StrCat(values)...});
  };
  add("--task", options.task);
  add("--slot", options.slot);
  add("--incarnation", options.incarnation);
  add("--coordinator", options.coordinator);
  add("--ranks", options.ranks);
  add("--max-ranks", options.max_ranks);
  add("--node", options.node);
  add("--round", options.round);
  add("--first-local-rank", options.first_local_rank);
  if (options.is_in_cluster) add("--in-cluster");
  if (options.has_remote_peers) add("--remote-peers");
  if (options.came_late) add("--came-late");
  if (options.departs) add("--departs");
  add("--access", options.access_descriptor);
  add("--line", options.channel_descriptor);
  add("--threads", options.threads);
  add("--device", options.device);
  for (const std::string& name : options.communicators) add("--communicator", name);
  add("--job", options.job_descriptor);
  add("--activity", options.activity_descriptor);
  for (const auto& [descriptor, path] : options.files) add("--file", descriptor, path);
  for (const std::string& drill : options.drills) add("--drill", drill);
  if (options.task == task::kBench) {
    add("--collective", options.bench.collective);
    for (const int64_t bytes : options.bench.sizes) add("--size", bytes);
    add("--iterations", options.bench.iterations);
    add("--warmups", options.bench.warmups);
  }
  if (options.task != task::kTrain) return arguments;
  arguments.push_back("--folder=" + options.folder);
  add("--run", options.run);
  if (options.profiles) add("--profile");
  for (const auto& [key, hash] : options.fingerprints) add("--fingerprint", key, hash);
  add("--start-steps", options.start.steps);
  add("--start-epoch", options.start.epoch);
  add("--start-samples", options.start.samples);
  return arguments;
}

}  // namespace lockstep
