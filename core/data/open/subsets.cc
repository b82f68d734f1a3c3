#include "core/data/open/subsets.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "core/base/random.h"
#include "core/data/column_view.h"
#include "core/data/sampler.h"

namespace lockstep {
namespace {

// Saved runs depend on which samples are chosen, so no edit to this file may change the choice.
constexpr size_t kMaxStrata = 100'000;

class SubsetColumn : public ColumnView {
 public:
  SubsetColumn(std::shared_ptr<const Column> whole, std::shared_ptr<const Mapping> samples)
      : ColumnView(std::move(whole)),
        samples_(std::move(samples)),
        shape_(Batched(std::ssize(ValuesIn<int64_t>(*samples_)), SampleOf(stored().shape()))) {}

  const Shape& shape() const override { return shape_; }

  std::optional<Levels> levels() const override {
    std::optional<Levels> levels = stored().levels();
    if (!levels) return std::nullopt;
    levels->read = [this, read = std::move(levels->read)](int64_t sample, uint8_t* out) {
      return read(StoredSample(sample), out);
    };
    return levels;
  }

 private:
  int64_t StoredSample(int64_t sample) const override {
    return ValuesIn<int64_t>(*samples_)[sample];
  }

  std::shared_ptr<const Mapping> samples_;
  Shape shape_;
};

struct Stratum {
  int64_t size = 0;
  int64_t quota = 0;
  uint64_t key = 0;
  int64_t seen = 0;
};
using Strata = std::map<double, Stratum>;  // By target.

absl::StatusOr<double> LabelOf(const Column& targets, int64_t sample) {
  double label = 0;
  LS_TRY(targets.Read(sample, {0, 1}, DType::kF64, &label));
  return label;
}

// The samples of one standing, less their copies. With no standings, all samples are new.
struct Pool {
  std::span<const Standing> standings;
  Standing standing;
  std::span<const int64_t> originals;

  bool Has(int64_t sample) const {
    if (!originals.empty() && originals[sample] != sample) return false;
    return standing == (standings.empty() ? Standing::kNew : standings[sample]);
  }
};

// Returns no strata unless each target is one whole number, and there are few enough different
// ones.
absl::StatusOr<Strata> CountClasses(const Column& targets, const Pool& pool) {
  Strata strata;
  if (targets.sample_elements() != 1) return strata;
  for (int64_t sample = 0; sample < targets.shape().front(); ++sample) {
    if (!pool.Has(sample)) continue;
    LS_TRY_ASSIGN(const double label, LabelOf(targets, sample));
    if (label != std::trunc(label) || strata.size() > kMaxStrata) return Strata();
    ++strata[label].size;
  }
  return strata;
}

// Lays the strata end to end and takes `count` evenly spaced places from a random start, which
// rounds each quota up or down without favouring any.
void ShareOut(Strata& strata, int64_t total, int64_t count, uint64_t key) {
  const auto places_before = [&](int64_t end) {
    return static_cast<int64_t>((static_cast<__int128>(end) * count + Derive(key, 0) % total) /
                                total);
  };
  int64_t start = 0;
  for (auto& [label, stratum] : strata) {
    stratum.quota = places_before(start + stratum.size) - places_before(start);
    stratum.key = Derive(key, 1 + start);
    start += stratum.size;
  }
}

// Marks up to `count` samples of the pool as chosen, and returns how many.
absl::StatusOr<int64_t> ChooseFrom(const Pool& pool, const Column& targets, int64_t count,
                                   uint64_t key, std::vector<bool>& is_chosen) {
  int64_t total = 0;
  for (int64_t sample = 0; sample < std::ssize(is_chosen); ++sample)
    total += pool.Has(sample) ? 1 : 0;
  count = std::min(count, total);
  if (count == 0) return 0;
  LS_TRY_ASSIGN(Strata strata, CountClasses(targets, pool));
  const bool has_classes = !strata.empty();
  if (!has_classes) strata[0].size = total;
  ShareOut(strata, total, count, key);
  for (int64_t sample = 0; sample < std::ssize(is_chosen); ++sample) {
    if (!pool.Has(sample)) continue;
    LS_TRY_ASSIGN(const double label, has_classes ? LabelOf(targets, sample) : 0.0);
    Stratum& stratum = strata.at(label);
    is_chosen[sample] = Permute(stratum.seen++, stratum.size, stratum.key) < stratum.quota;
  }
  return count;
}

absl::Status WriteSamples(const Column& targets, Part part, int64_t count, uint64_t key,
                          std::span<const Standing> standings, std::span<const int64_t> originals,
                          ByteSink write) {
  std::vector<bool> is_chosen(targets.shape().front());
  for (const Standing standing : {Standing::kHeldOut, Standing::kNew}) {
    LS_TRY_ASSIGN(const int64_t chosen,
                  ChooseFrom({standings, standing, originals}, targets, count, key, is_chosen));
    count -= chosen;
  }
  for (int64_t sample = 0; sample < std::ssize(is_chosen); ++sample) {
    const int64_t original = originals.empty() ? sample : originals[sample];
    if (is_chosen[original] == (part == Part::kChosen))
      LS_TRY(write(BytesOf(std::span(&sample, 1))));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Dataset> TakePart(const Dataset& whole, Part part, int64_t count, uint64_t key,
                                 std::string_view cache_key, InputFiles& files,
                                 std::span<const Standing> standings,
                                 std::span<const int64_t> originals) {
  const auto write_samples = [&](ByteSink write) {
    return WriteSamples(*whole.targets, part, count, key, standings, originals, write);
  };
  const std::string name =
      absl::StrCat("part ", static_cast<int>(part), " ", count, " ", key, " ", cache_key);
  LS_TRY_ASSIGN(const auto samples, files.Derive(name, write_samples));
  Dataset subset = whole;
  subset.inputs = std::make_shared<SubsetColumn>(whole.inputs, samples);
  subset.targets = std::make_shared<SubsetColumn>(whole.targets, samples);
  for (Field& field : subset.fields)
    field.column = std::make_shared<SubsetColumn>(field.column, samples);
  for (ReadCrop* crops : {&subset.read_input_crop, &subset.read_target_crop}) {
    if (!*crops) continue;
    *crops = [read = *crops, samples](int64_t sample, ChooseBox choose, DType dtype, void* out) {
      return read(ValuesIn<int64_t>(*samples)[sample], choose, dtype, out);
    };
  }
  return subset;
}

}  // namespace lockstep
