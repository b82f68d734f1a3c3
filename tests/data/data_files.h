#ifndef LOCKSTEP_TESTS_DATA_DATA_FILES_H_
#define LOCKSTEP_TESTS_DATA_DATA_FILES_H_

#include <unistd.h>
#include <zlib.h>

#include "absl/strings/str_join.h"
#include "core/data/open/job_data.h"
#include "launcher/job_file/data_section.h"
#include "tests/fuzz/writers.h"
#include "tests/support/files.h"

namespace lockstep::test {

using Rows = std::vector<Floats>;

class DataFiles : public InTempFolder {
 protected:
  // `keys` are those of a job's data section, as they would stand between braces.
  static absl::StatusOr<DataSpec> Spec(const std::string& keys, bool needs_targets = true) {
    LS_TRY_ASSIGN(YamlNode tree, ParseYaml("data: {" + keys + "}", "job.yaml"));
    DataSpec spec = {.needs_targets = needs_targets};
    LS_TRY(ReadData(Must(Section::Of(tree, std::string(kRootTitle))), spec));
    return spec;
  }

  static absl::StatusOr<JobData> Open(const std::string& keys, uint64_t seed = 1) {
    LS_TRY_ASSIGN(const DataSpec spec, Spec(keys));
    InputFiles files;
    return JobData::Open(spec, seed, /*trains=*/true, files);
  }

  // Opens the data as a worker does, which inherits its launcher's files and runs no Python.
  static absl::StatusOr<JobData> OpenAsWorker(DataSpec spec, const InputFiles& launcher) {
    spec.tokenize = nullptr;
    InputFiles files;
    for (const auto& [name, file] : launcher.descriptors()) files.Adopt(name, Fd(dup(file.get())));
    return JobData::Open(spec, 1, /*trains=*/true, files);
  }

  // Opens `path` as `lockstep predict` does for a run that has `record`, which goes in data.json.
  static absl::StatusOr<JobData> OpenForPrediction(DataSpec spec, const DataRecord& record,
                                                   const std::string& path) {
    WriteText("data.json", FormatDataRecord(record));
    spec.record = "data.json";
    DataSource& source = spec.eval.emplace(spec.train);
    source.inputs = source.path = path;
    source.has_targets = false;
    InputFiles files;
    return JobData::Open(spec, 1, /*trains=*/false, files);
  }

  // Returns the column's values as the model gets them.
  static Rows Values(const Column& column) {
    Rows rows(column.shape().front());
    std::vector<float> values(column.sample_elements());
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      Must(column.Read(i, {0, std::ssize(values)}, DType::kF32, values.data()));
      rows[i].assign(values.begin(), values.end());
    }
    return rows;
  }

  static Floats Flat(const Column& column) {
    Floats all;
    for (const Floats& row : Values(column)) all.insert(all.end(), row.begin(), row.end());
    return all;
  }

  static std::string NotesOf(const JobData& data) { return absl::StrJoin(data.notes, "\n"); }
};

inline std::string Gzip(const std::string& bytes) {
  gzFile file = gzopen("packed", "wb");
  gzwrite(file, bytes.data(), bytes.size());
  gzclose(file);
  return ReadText("packed");
}

inline ValueRule Ids(int count) {
  return {.dtype = DType::kI32, .min = 0, .max = count - 1.0, .explanation = "that is too large"};
}

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_DATA_DATA_FILES_H_
