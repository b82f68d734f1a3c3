// A job's data sets, from what the user wrote to columns that can be read.

#ifndef LOCKSTEP_CORE_DATA_OPEN_JOB_DATA_H_
#define LOCKSTEP_CORE_DATA_OPEN_JOB_DATA_H_

#include <map>
#include <optional>
#include <string>

#include "core/data/data_record.h"
#include "core/data/data_spec.h"
#include "core/data/dataset.h"

namespace lockstep {

struct JobData {
  // What takes a pass over the data (a parsed CSV file, a folder's listing, a split, statistics) is
  // kept in `files`, so only the first call on a machine pays for it. A job that does not train has
  // only `eval`, and opens the training data only for what `spec.record` cannot tell.
  static absl::StatusOr<JobData> Open(const DataSpec& spec, uint64_t seed, bool trains,
                                      InputFiles& files);

  // Reads all the data, and refuses the first value that the model or the loss cannot take.
  absl::Status Check(const ValueRule& inputs, const ValueRule& targets) const;
  // Reads all the data, and returns its hashes by the job file's keys, such as "data.train.inputs".
  // They mean nothing if a data set's CheckUnchanged fails afterwards.
  std::map<std::string, std::string> Fingerprints() const;

  std::optional<Dataset> train;
  std::optional<Dataset> eval;
  DataRecord record;
  Strings notes;  // For the user. Only the first Open on a machine finds them all.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_JOB_DATA_H_
