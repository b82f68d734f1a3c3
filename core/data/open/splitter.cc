#include "core/data/open/splitter.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/data/open/subsets.h"
#include "core/data/sampler.h"

namespace lockstep {

Splitter::Splitter(const DataSpec& spec, uint64_t seed, SampleKind kind, DataRecord& saved,
                   InputFiles& files)
    : spec_(spec),
      seed_(seed),
      kind_(kind),
      files_(files),
      history_(std::exchange(saved.history, {})),
      fingerprint_(saved.held_out) {}

// Also finds the copies.
absl::StatusOr<int64_t> Splitter::CountDistinct(const Dataset& whole, std::string_view cache_key) {
  if (kind_ != SampleKind::kConversation) return whole.size();
  const auto write_originals = [&](ByteSink write) -> absl::Status {
    std::unordered_map<uint64_t, int64_t> firsts;
    for (int64_t sample = 0; sample < whole.size(); ++sample) {
      const uint64_t hash = whole.inputs->HashSample(sample);  // 0 if it was not read.
      const int64_t first = hash == 0 ? sample : firsts.try_emplace(hash, sample).first->second;
      LS_TRY(write(BytesOf(std::span(&first, 1))));
    }
    return absl::OkStatus();
  };
  LS_TRY_ASSIGN(originals_, files_.Derive(absl::StrCat("originals ", cache_key), write_originals));
  const auto originals = ValuesIn<int64_t>(*originals_);
  int64_t distinct = 0;
  for (int64_t sample = 0; sample < std::ssize(originals); ++sample)
    distinct += originals[sample] == sample ? 1 : 0;
  return distinct;
}

// Holds out up to `count` samples that the history's first `runs` runs were not trained on.
absl::StatusOr<Splitter::Split> Splitter::SplitAfter(int64_t runs, const Dataset& whole,
                                                     std::string_view cache_key, int64_t count) {
  const uint64_t key = KeyFor(seed_, DataDraw::kSplit);
  const std::string pool_key = absl::StrCat(cache_key, "\nafter ", runs, " runs");
  std::shared_ptr<const Mapping> file;
  if (runs > 0) {
    const auto write_standings = [&](ByteSink write) -> absl::Status {
      LS_TRY_ASSIGN(const auto found,
                    FindStandings(*whole.inputs, kind_, std::span(history_.runs).first(runs)));
      return write(BytesOf(std::span(found)));
    };
    LS_TRY_ASSIGN(file, files_.Derive("standings " + pool_key, write_standings));
  }
  const auto standings = file ? ValuesIn<Standing>(*file) : std::span<const Standing>();
  if (std::ranges::count(standings, Standing::kTrained) == whole.size()) return Split();

  Split split = {.cache_key = absl::StrCat(pool_key, "\nsplit ", count, " by ", key)};
  const auto originals = originals_ ? ValuesIn<int64_t>(*originals_) : std::span<const int64_t>();
  const auto take = [&](Part part) {
    return TakePart(whole, part, count, key, pool_key, files_, standings, originals);
  };
  LS_TRY_ASSIGN(split.held_out, take(Part::kChosen));
  LS_TRY_ASSIGN(split.rest, take(Part::kRest));
  const auto write_hash = [&](ByteSink write) {
    return write(FormatHash(split.held_out.inputs->Fingerprint()));
  };
  LS_TRY_ASSIGN(const auto hash, files_.Derive("fingerprint " + split.cache_key, write_hash));
  split.fingerprint = hash->bytes();
  return split;
}

// The saved run's split stands if it can be made again. Otherwise a new one is made, of samples
// that no run was trained on. A resume is left to be refused by its checkpoint's fingerprints.
absl::StatusOr<Splitter::Split> Splitter::Choose(const Dataset& whole, std::string_view cache_key,
                                                 int64_t count) {
  if (!fingerprint_.empty()) {
    LS_TRY_ASSIGN(Split split, SplitAfter(history_.runs_before_split, whole, cache_key, count));
    if (split.fingerprint == fingerprint_) return split;
  }
  // Only the launcher's spec says whether the run is resumed, and its workers must choose as it
  // did.
  const auto write_resumes = [&](ByteSink write) { return write(spec_.resumes ? "yes" : "no"); };
  LS_TRY_ASSIGN(const auto resumes, files_.Derive("whether it resumes", write_resumes));
  if (resumes->bytes() == "yes") return SplitAfter(0, whole, cache_key, count);
  if (!history_.is_complete) {
    return Invalid("this split may hold samples that the weights were trained on, as an earlier ",
                   "Lockstep did not record them (", spec_.record, ") and their data has changed ",
                   "or gone; restore that data and put new samples in other files, or give ",
                   "data.eval files of its own");
  }
  is_new_split_ = true;
  history_.runs_before_split = std::ssize(history_.runs);
  LS_TRY_ASSIGN(Split split, SplitAfter(history_.runs_before_split, whole, cache_key, count));
  if (!split.fingerprint.empty()) return split;
  return Invalid("no sample can be held out, as the weights were trained on all of them (",
                 spec_.record, "); give data.eval files of its own");
}

absl::StatusOr<Splitter::Split> Splitter::HoldOut(const Dataset& whole, std::string_view cache_key,
                                                  Strings& notes) {
  const double fraction = *spec_.eval->split;
  LS_TRY_ASSIGN(const int64_t distinct, CountDistinct(whole, cache_key));
  const int64_t count = std::llround(fraction * distinct);
  if (count < 1 || count >= distinct) {
    return Invalid(
        "a split of ", FormatNumber(fraction), " of ",
        Plural(distinct, distinct < whole.size() ? "distinct conversation" : "sample"),
        count < 1 ? " leaves none to evaluate; raise it" : " leaves none to train on; lower it");
  }
  LS_TRY_ASSIGN(Split split, Choose(whole, cache_key, count));
  if (split.held_out.size() < count) {
    notes.push_back(absl::StrCat("the split has ", Plural(split.held_out.size(), "sample"),
                                 " rather than ", FormatCount(count),
                                 ", as the weights were trained on all the others"));
  }
  if (distinct < whole.size()) {
    notes.push_back(absl::StrCat("data.train has ",
                                 Plural(whole.size() - distinct, "repeated conversation"),
                                 "; the split keeps all copies of each on one side"));
  }
  held_out_ = split.held_out.inputs;
  fingerprint_ = split.fingerprint;
  return split;
}

absl::Status Splitter::AddRun(const Column& trained, std::string_view cache_key) {
  if (!held_out_) fingerprint_.clear();  // This run may train on what the last one held out.
  const auto write_history = [&](ByteSink write) -> absl::Status {
    LS_TRY_ASSIGN(SampleHistory::Run run,
                  DescribeRun(trained, held_out_.get(), kind_, history_.runs));
    DataRecord extended = {.history = history_};
    if (is_new_split_ || !run.trained.bits.empty()) extended.history.runs.push_back(std::move(run));
    return write(FormatDataRecord(extended));
  };
  LS_TRY_ASSIGN(const auto file, files_.Derive(absl::StrCat("history ", cache_key), write_history));
  LS_TRY_ASSIGN(DataRecord extended, ParseDataRecord(file->bytes()));
  history_ = std::move(extended.history);
  return absl::OkStatus();
}

void Splitter::MoveInto(DataRecord& record) && {
  record.held_out = std::move(fingerprint_);
  record.history = std::move(history_);
}

}  // namespace lockstep
