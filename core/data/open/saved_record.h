// What belongs to weights stays with them: a job whose weights come from a run reads its data by
// that run's record, whether it resumes, trains on, evaluates or predicts.

#ifndef LOCKSTEP_CORE_DATA_OPEN_SAVED_RECORD_H_
#define LOCKSTEP_CORE_DATA_OPEN_SAVED_RECORD_H_

#include "core/data/data_record.h"
#include "core/data/dataset.h"

namespace lockstep {

// Returns the record that the job starts from. Its format is empty if the job is to learn its own
// classes, columns and statistics. `complete` may first fill in a history that the file lacks.
//
// The answer is kept in `files`, and later calls give the same one. Workers therefore follow their
// launcher, whatever their own `spec` says and whatever has become of the file.
absl::StatusOr<DataRecord> OpenSavedRecord(
    const DataSpec& spec, bool trains, InputFiles& files,
    absl::FunctionRef<void(DataRecord&)> complete = [](DataRecord&) {});

// Formats the parts of `record` that say how stored values become a model's inputs and targets.
std::string SummarizeRecord(DataRecord record);

// Makes OpenSavedRecord give the record of that `summary`, with the other parts taken from `own`.
absl::Status ReplaceSavedRecord(std::string_view summary, const DataRecord& own, InputFiles& files);

// Refuses training data of which `saved` would lose something. `opened` is that data as it was read
// by `saved`. `alone` is the record that it gives by itself, if it is valid by itself.
absl::Status CheckRecordSuits(const DataSpec& spec, const DataRecord& saved,
                              const absl::StatusOr<Dataset>& opened,
                              const std::optional<DataRecord>& alone);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_SAVED_RECORD_H_
