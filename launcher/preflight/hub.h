// Brings the files of a job's Hub names into huggingface_hub's cache, in two stages. The small
// files come before the job is read, and the weights only once it is known that they are wanted.
// What a run has kept for itself is never fetched, so its commands need neither the Hub nor Python.

#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_HUB_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_HUB_H_

#include <filesystem>

#include "launcher/job_file/job_file.h"

namespace lockstep {

// Decides which of the job's folders are Hub names, pins those, and fetches what ReadJobFile reads.
// If `run` is a run's folder, a value that the run had means what it meant then.
absl::Status PinHubNames(YamlNode& tree, const std::filesystem::path& run);

// These fetch what the job, which has its data record and its start by now, does not get from a
// run.
absl::Status FetchHubTokenizer(JobFile& file);
absl::Status FetchHubFiles(JobFile& file);  // The tokenizer and the weights.

// Fetches all that the importer reads of the pretrained model.
absl::Status FetchWholeModel(const JobFile& file);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_HUB_H_
