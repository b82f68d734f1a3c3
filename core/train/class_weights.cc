#include "core/train/class_weights.h"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "absl/strings/str_join.h"
#include "core/base/parallel.h"

namespace lockstep {
namespace {

constexpr std::string_view kClassWeights = "weight";

// Values that are no class are left for the data's own check to refuse.
absl::StatusOr<Ints> CountClasses(const Column& targets, const ValueRule& rule) {
  Ints counts(static_cast<size_t>(rule.max) + 1);
  const int threads = ThreadsFor(targets);
  std::mutex mutex;
  LS_TRY(ParallelFor(threads, threads, [&](int64_t part) {
    const Range samples = EvenShare(targets.shape().front(), threads, part);
    Floats values(targets.sample_elements());
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      LS_TRY(targets.Read(sample, {0, std::ssize(values)}, DType::kF64, values.data()));
      const std::lock_guard lock(mutex);
      for (const double value : values) {
        if (value >= 0 && value <= rule.max && value != rule.exception)
          ++counts[static_cast<size_t>(value)];
      }
    }
    return absl::OkStatus();
  }));
  return counts;
}

// Only the first process on a machine reads the targets.
absl::StatusOr<Floats> BalancedWeights(const Dataset& data, const ValueRule& rule,
                                       InputFiles& files) {
  const std::string key =
      absl::StrCat("class counts of ", data.targets->source(), " ", data.size(), " ", rule.max, " ",
                   rule.exception.value_or(-1), " ", absl::StrJoin(data.class_names, "\n"));
  LS_TRY_ASSIGN(const auto file, files.Derive(key, [&](ByteSink write) {
    LS_TRY_ASSIGN(const Ints counts, CountClasses(*data.targets, rule));
    return write(BytesOf(std::span(counts)));
  }));
  const std::span<const int64_t> counts = ValuesIn<int64_t>(*file);
  const auto targets = static_cast<double>(std::reduce(counts.begin(), counts.end()));
  const int64_t classes = std::ssize(counts) - std::ranges::count(counts, 0);
  Floats weights;
  weights.reserve(counts.size());
  for (const int64_t count : counts)
    weights.push_back(count > 0 ? targets / static_cast<double>(classes * count) : 1);
  return weights;
}

}  // namespace

std::optional<Component> WithoutBalancing(const Component& loss) {
  if (loss.type != "cross_entropy" || !loss.attrs.Has(kClassWeights) ||
      loss.attrs.Get(kClassWeights) != Attr("balanced")) {
    return std::nullopt;
  }
  Component plain = {.type = loss.type, .origin = loss.origin};
  for (const auto& [name, value] : loss.attrs.entries()) {
    if (name != kClassWeights) plain.attrs.Set(name, value);
  }
  return plain;
}

absl::StatusOr<Component> BalanceLoss(const Job& job, const JobData& data, const Model& model,
                                      InputFiles& files) {
  std::optional<Dataset> train = data.train;
  if (!train) {
    LS_TRY_ASSIGN(JobData opened,
                  At("loss.weight: balanced needs the training data, unless you pass "
                     "--set loss.weight=null",
                     JobData::Open(job.data, job.seed, /*trains=*/true, files)));
    train = std::move(opened.train);
  }
  LS_TRY_ASSIGN(Floats weights, BalancedWeights(*train, model.target_rule, files));
  Component loss = job.loss;
  loss.attrs.Set(kClassWeights, std::move(weights));
  return loss;
}

}  // namespace lockstep
