#ifndef LOCKSTEP_CORE_DATA_OPEN_SPLITTER_H_
#define LOCKSTEP_CORE_DATA_OPEN_SPLITTER_H_

#include <memory>
#include <string>

#include "core/data/data_record.h"
#include "core/data/dataset.h"
#include "core/data/open/history.h"

namespace lockstep {

// Holds out a part of a job's training data, and keeps the record of which samples its weights have
// met. A job that starts from no run holds out what its seed chooses.
class Splitter {
 public:
  struct Split {
    Dataset held_out;
    Dataset rest;
    std::string cache_key;    // Identifies the split; see InputFiles::Derive.
    std::string fingerprint;  // Of the held-out inputs. It is empty if there are none.
  };

  // Takes the history out of `saved`. `spec` and `files` must outlive it.
  Splitter(const DataSpec& spec, uint64_t seed, SampleKind kind, DataRecord& saved,
           InputFiles& files);

  // Holds out the job's fraction of `whole`, or less if the weights were trained on too much of it.
  // Copies of a conversation count as one, and stay on one side.
  absl::StatusOr<Split> HoldOut(const Dataset& whole, std::string_view cache_key, Strings& notes);
  // Adds this run to the history, unless it brings nothing new, as when it is resumed.
  absl::Status AddRun(const Column& trained, std::string_view cache_key);

  void MoveInto(DataRecord& record) &&;

 private:
  absl::StatusOr<int64_t> CountDistinct(const Dataset& whole, std::string_view cache_key);
  absl::StatusOr<Split> Choose(const Dataset& whole, std::string_view cache_key, int64_t count);
  absl::StatusOr<Split> SplitAfter(int64_t runs, const Dataset& whole, std::string_view cache_key,
                                   int64_t count);

  const DataSpec& spec_;
  const uint64_t seed_;
  const SampleKind kind_;
  InputFiles& files_;
  SampleHistory history_;
  std::shared_ptr<const Mapping>
      originals_;                           // As TakePart takes them. Only conversations have any.
  std::string fingerprint_;                 // As DataRecord::held_out.
  std::shared_ptr<const Column> held_out_;  // The held-out inputs, or null without a split.
  bool is_new_split_ = false;               // Whether the split differs from the saved record's.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_SPLITTER_H_
