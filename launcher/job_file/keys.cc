#include "launcher/job_file/keys.h"

#include <algorithm>

#include "launcher/job_file/job_file.h"
#include "launcher/job_file/key_helpers.h"

namespace lockstep {
namespace {

Setting DeviceSetting() {
  return {{"device", kString, "auto"}, "Where to compute. auto takes the GPUs, if there are any."};
}

Keys::Part Cluster() {
  return {"cluster", "How the ranks talk, and what is done when one is lost."};
}

Keys::Part Plugins() {
  return {"plugins", "Shared objects that add devices, communicators, ops or layers."};
}

}  // namespace

const Param& Keys::ParamOf(std::string_view name) const {
  const auto found =
      std::ranges::find(settings, name, [](const Setting& one) { return one.param.name; });
  CHECK(found != settings.end()) << name;
  return found->param;
}

Keys RootKeys() {
  return {{{{"seed", kInt, 0, kNonNegative}, "Decides every random draw."}, DeviceSetting()},
          {{"extends", "A job file that this one lies over. The path starts at this file."},
           {"data", "The files to learn from, and how they are prepared.", kRequired},
           {"model", "Layers, or a family and its config, or a pretrained folder.", kRequired},
           {"loss", "What training lowers.", kRequired},
           {"optimizer", "How a step changes the weights.", kRequired},
           {"schedule", "How the learning rate changes over the run."},
           {"train", "The batch, and the run's length.", kRequired},
           {"checkpoint", "When to save, and what to keep."},
           {"checks", "What guards the run against wrong numbers."},
           Cluster(),
           Plugins()}};
}

Keys SetupKeys() { return {{DeviceSetting()}, {Cluster(), Plugins()}}; }

Param TypeParam() { return Required("type", kString); }

Keys ChecksKeys() {
  const ChecksSpec defaults;
  return {{{Flag("links", defaults.links), "Tries every link before a group's first step."},
           {Flag("reduction", defaults.reduction), "Checks every sum over the ranks."},
           {{"replicas_every_steps", kInt, defaults.replicas_every_steps, kSizeOrZero},
            "How often the ranks' states are compared. 0: only before saves."},
           {{"audit_every_steps", kInt, defaults.audit_every_steps, kSizeOrZero},
            "How often, and before each save, the ranks check each other's computing. 0: never."},
           {Choice("on_nonfinite", {"stop", "skip"}),
            "What to do about a step whose loss or gradient is not finite."},
           {{"stall_timeout", kSeconds, absl::ToDoubleSeconds(JobFile().stall_timeout), {0.5, 1e7}},
            "How long nothing may move before a warning."}}};
}

Keys ClusterKeys() {
  return {
      {{{"communicator", kString, "auto"}, "auto takes the best that passes the link check."},
       {Choice("algorithm", {"auto", "hierarchical", "ring", "one_device"}),
        "How host and tcp sum."},
       {{"threads", kInt, "auto", {1, 1024}, {"auto"}}, "For each rank."},
       {{"min_ranks", kInt, 1, kSize}, "With fewer, the job saves and stops."},
       {Flag("bind_cores", true), "Keeps each CPU rank on cores of its own, if there are enough."},
       {{"max_restarts", kInt, 3, kSizeOrZero}, "How many lost ranks a launch replaces."},
       {{"heartbeat_timeout", kSeconds, 10.0, {0.5, 86400}},
        "How long a rank or a machine may be silent before it counts as lost."},
       {{"join_timeout", kSeconds, 600.0, {0.5, 1e7}},
        "How long a machine waits for the others."}}};
}

}  // namespace lockstep
