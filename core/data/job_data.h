// A job's data sets, from what the user wrote to columns that can be read.

#ifndef LOCKSTEP_CORE_DATA_JOB_DATA_H_
#define LOCKSTEP_CORE_DATA_JOB_DATA_H_

#include <map>
#include <optional>
#include <string>

#include "core/data/dataset.h"

namespace lockstep {

struct DataSpec {
  DataSource train;
  std::optional<DataSource> eval;
  std::optional<Normalization> normalize;
  bool shuffle = true;
  bool drop_last = false;

  struct File {
    std::string origin;
    std::string path;
  };
  // For messages about one of JobData's fingerprints.
  File FileOf(std::string_view fingerprint) const;
};

struct JobData {
  // Reads only the headers. A job that does not train has only `eval`.
  static absl::StatusOr<JobData> Open(const DataSpec& spec, uint64_t seed, bool trains,
                                      InputFiles& files);

  // These two read all the data.
  absl::Status Check(const ValueRule& inputs, const ValueRule& targets) const;
  // By the job file's keys, such as "data.train.inputs".
  std::map<std::string, std::string> Fingerprints() const;

  std::optional<Dataset> train;
  std::optional<Dataset> eval;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_JOB_DATA_H_
