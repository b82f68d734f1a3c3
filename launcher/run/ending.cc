#include "launcher/run/ending.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "core/base/fault.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

std::string DescribeStop(const Outcome& outcome, const JobMinimum& minimum) {
  if (outcome.has_departed) return "left the job on " + *outcome.stop_signal;
  const std::optional<int> left = outcome.ending->too_few_ranks;
  if (!left || outcome.stop_signal) return "stopped by " + outcome.stop_signal.value_or("a signal");
  const std::string start = absl::StrCat("stopped with ", Plural(*left, "rank"), " left, ");
  if (!minimum.outlives_ranks) return start + "as MPI cannot go on without the others";
  if (*left < minimum.ranks)
    return absl::StrCat(start, "fewer than cluster.min_ranks (", minimum.ranks, ")");
  if (*left < minimum.ranks_that_fit) {
    return absl::StrCat(start,
                        minimum.is_sharded ? "and the sharded job" : "and batch norm's whole batch",
                        " fits in the memory of no fewer than ", minimum.ranks_that_fit);
  }
  return absl::StrCat(start, "on fewer machines than the ", minimum.machines, " of --nodes");
}

std::string DescribeSaved(const FolderState& folder) {
  if (!folder.is_kept_here && !folder.is_guest)
    return folder.other_keeper.empty() ? "" : "; " + folder.other_keeper + " keeps the run folder";
  if (folder.is_as_found) return "; the earlier run is unchanged";
  if (!folder.saved_step) return "";
  return absl::StrCat("; step ", *folder.saved_step, " is saved in ", folder.saved_path, ", and ",
                      folder.new_name.empty() ? "--resume" : ResumeCommand(folder.new_name),
                      " goes on from there");
}

// A stop is a failure if the same command would not find the state, so that no scheduler repeats
// it.
std::optional<Explanation> ExplainFailedStop(std::string_view why, const FolderState& folder) {
  const std::string saved = DescribeSaved(folder);
  if (folder.is_kept_here && !folder.checkpoint.ok()) {
    return Explanation{
        ExitCode::kFailed,
        absl::StrCat(why, ", but could not save: ", folder.checkpoint.message(), saved)};
  }
  if (folder.is_rescued) return Explanation{ExitCode::kFailed, absl::StrCat(why, saved)};
  return std::nullopt;
}

}  // namespace

std::string CommandOnFolder(std::string_view command, const std::string& folder,
                            std::string_view flags) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("/._-", c);
  };
  const std::string quoted = "'" + absl::StrReplaceAll(folder, {{"'", "'\\''"}}) + "'";
  return absl::StrCat("`lockstep ", command, " ",
                      std::ranges::all_of(folder, is_plain) ? folder : quoted,
                      flags.empty() ? "" : " ", flags, "`");
}

std::string ResumeCommand(const std::string& folder) {
  return CommandOnFolder("train", folder, "--resume");
}

Explanation ExplainEnding(const absl::StatusOr<Outcome>& outcome, int64_t last_step,
                          const FolderState& folder, const JobMinimum& minimum) {
  // A machine that has tried to save the model goes by that, whatever happened afterwards.
  if (folder.model ? folder.model->ok()
                   : outcome.ok() && outcome->ending && outcome->ending->finished)
    return {ExitCode::kDone};

  const std::string saved = DescribeSaved(folder);
  const absl::Status& error = outcome.status();
  if (absl::IsCancelled(error)) {
    const int64_t first_lost = folder.saved_step.value_or(0) + 1;
    const std::string lost =
        minimum.is_sharded && folder.is_kept_here && first_lost < last_step
            ? absl::StrCat("; steps ", first_lost, " to ", last_step,
                           " could not be saved, as this machine lacks some shards")
            : "";
    return ExplainFailedStop(error.message(), folder)
        .value_or(Explanation{ExitCode::kStopped, absl::StrCat(error.message(), lost, saved)});
  }
  if (folder.is_in_cluster && !folder.is_kept_here && absl::IsInvalidArgument(error))
    return {ExitCode::kBadInput, std::string(error.message())};
  if (!error.ok()) return {ExitCode::kFailed, absl::StrCat(error.message(), saved)};
  if (!outcome->ending) {
    return {ExitCode::kFailed, absl::StrCat("stopped by a second SIGINT after step ", last_step,
                                            ", without saving", saved)};
  }

  std::optional<Failure> failure = outcome->ending->failure;
  if (!failure && folder.model) {
    const std::string kind = FaultKindOf(*folder.model);
    failure = {.kind = kind.empty() ? fault::kBadCheckpoint : kind,
               .step = last_step,
               .status = At("the final model was not saved", *folder.model)};
  }
  if (failure) return {ExitCode::kFailed, absl::StrCat(failure->status.message(), saved), failure};

  const std::string why = DescribeStop(*outcome, minimum);
  if (std::optional<Explanation> failed = ExplainFailedStop(why, folder)) return *std::move(failed);
  if (!folder.is_kept_here) return {ExitCode::kStopped, why + saved};
  if (folder.is_as_found) {
    return {ExitCode::kStopped,
            absl::StrCat(why, " before its first step", saved, ", so repeat this command")};
  }
  if (folder.saved_step) return {ExitCode::kStopped, why + saved};
  return {ExitCode::kStopped,
          why + (last_step == 0 ? " before the first step" : "; this folder has no checkpoint")};
}

}  // namespace lockstep
