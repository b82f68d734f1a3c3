#include "launcher/preflight/earlier_run.h"

#include "absl/strings/numbers.h"
#include "core/base/file.h"
#include "core/base/hash.h"
#include "core/data/open/job_data.h"
#include "launcher/job_file/data_section.h"
#include "launcher/run/names.h"
#include "launcher/run/resumption.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

bool MakesOtherTask(const Change& change) {
  // A later release may read more of a pretrained folder's config than the run did.
  if (change.IsUnder("model.config") && change.before == "nothing") return false;
  if (change.key == "model.overrides") return false;  // It follows from the other keys.
  if (change.IsUnder("model") || change.key == "loss.type") return true;
  const bool is_data = change.IsUnder("data.train") || change.IsUnder("data.normalize") ||
                       change.IsUnder("data.normalize_targets");
  return is_data && !change.origin.starts_with("--set") && change.key != "data.train.max_samples";
}

// Opens the data as the run would if it were resumed.
absl::StatusOr<JobData> OpenDataOfRun(const fs::path& folder) {
  const fs::path path = folder / run_file::kJob;
  LS_TRY_ASSIGN(const std::string text, ReadFile(path, kMaxYamlBytes));
  LS_TRY_ASSIGN(YamlNode tree, ParseYaml(text, path));
  LS_TRY_ASSIGN(const Section root, Section::Of(tree, std::string(kRootTitle)));
  uint64_t seed = 0;
  if (root.Get("seed") == nullptr || !absl::SimpleAtoi(root.Get("seed")->text, &seed)) {
    return Invalid(path.string(), " has no seed");
  }
  DataSpec spec;
  LS_TRY(ReadData(root, spec));
  spec.record = folder / run_file::kData;
  spec.resumes = true;
  if (spec.eval && !spec.eval->split) spec.eval.reset();
  InputFiles files;
  return JobData::Open(spec, seed, /*trains=*/true, files);
}

}  // namespace

absl::StatusOr<std::optional<Change>> FindOtherTask(const Registry& registry,
                                                    const fs::path& folder, const JobFile& file) {
  const fs::path path = folder / run_file::kJob;
  LS_TRY_ASSIGN(const std::string text, ReadFile(path, kMaxYamlBytes));
  LS_TRY_ASSIGN(const YamlNode earlier, ResolveEarlierJob(registry, text, path));
  for (const Change& change : FindChanges(earlier, file.resolved)) {
    if (MakesOtherTask(change)) return change;
  }
  return std::nullopt;
}

void RecoverHistory(const fs::path& path, DataRecord& record) {
  const absl::StatusOr<JobData> data = OpenDataOfRun(path.parent_path());
  if (!data.ok() || data->record.held_out != record.held_out) return;
  // A checkpoint vouches for all the trained samples. Without one, the held-out ones must do.
  const auto search = CheckpointDirectory(path.parent_path() / run_file::kCheckpoints).FindNewest();
  if (search.ok() && search->newest) {
    const auto& saved = search->newest->provenance().fingerprints;
    const auto inputs = saved.find("data.train.inputs");
    if (inputs == saved.end() || inputs->second != FormatHash(data->train->inputs->Fingerprint()))
      return;
  } else if (record.held_out.empty()) {
    return;
  }
  record.history = data->record.history;
}

}  // namespace lockstep
