#include "core/data/open/history.h"

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/base/hash.h"
#include "core/base/parallel.h"
#include "core/base/resources.h"

namespace lockstep {
namespace {

// A window's hash is a polynomial in its tokens, so that moving it on by a token takes one step.
// Saved runs depend on it, so it must never change.
constexpr uint64_t kWindowBase = 0x9e3779b97f4a7c15;

uint64_t AppendToken(uint64_t hash, int32_t token) {
  return hash * kWindowBase + static_cast<uint32_t>(token) + 1;
}

absl::Status ReadWindow(const Column& inputs, int64_t sample, std::vector<int32_t>& tokens) {
  tokens.resize(inputs.sample_elements());
  return inputs.Read(sample, {0, std::ssize(tokens)}, DType::kI32, tokens.data());
}

absl::StatusOr<std::vector<uint64_t>> HashSamples(const Column& inputs, SampleKind kind) {
  std::vector<uint64_t> hashes(inputs.shape().front());
  if (inputs.decodes() || kind == SampleKind::kConversation || kind == SampleKind::kText) {
    LS_TRY(ParallelFor(std::ssize(hashes), ThreadsFor(inputs), [&](int64_t sample) {
      hashes[sample] = inputs.HashSample(sample);
      return absl::OkStatus();
    }));
    return hashes;
  }
  if (kind == SampleKind::kValues) {
    // As float32, so that a sample is still known once its array has been saved as another type.
    std::vector<float> values(inputs.sample_elements());
    for (int64_t sample = 0; sample < std::ssize(hashes); ++sample) {
      LS_TRY(inputs.Read(sample, {0, std::ssize(values)}, DType::kF32, values.data()));
      hashes[sample] = HashBytes(BytesOf(std::span<const float>(values)));
    }
    return hashes;
  }
  std::vector<int32_t> tokens;
  for (int64_t sample = 0; sample < std::ssize(hashes); ++sample) {
    LS_TRY(ReadWindow(inputs, sample, tokens));
    for (const int32_t token : tokens) hashes[sample] = AppendToken(hashes[sample], token);
  }
  return hashes;
}

// Marks the samples of `part` that overlap a window that the run was trained on, at any offset of
// the stream. It touches no other standings.
absl::Status MarkOverlaps(const Column& inputs, const SampleHistory::Run& run, Range part,
                          std::vector<Standing>& standings) {
  const int64_t length = inputs.sample_elements();
  const int64_t margin = run.window / length + 1;
  const int64_t begin = std::max<int64_t>(part.begin - margin, 0);
  const int64_t end = std::min(part.end + margin, std::ssize(standings));
  uint64_t first_weight = 1;  // What a token is multiplied by when it leaves the window.
  for (int64_t i = 0; i < run.window; ++i) first_weight *= kWindowBase;
  std::vector<int32_t> recent(run.window);
  std::vector<int32_t> tokens;
  uint64_t hash = 0;
  int64_t seen = 0;
  int64_t next = part.begin;  // The first sample that is unmarked and within the window's reach.
  for (int64_t sample = begin; sample < end; ++sample) {
    LS_TRY(ReadWindow(inputs, sample, tokens));
    for (const int32_t token : tokens) {
      int32_t& oldest = recent[seen % run.window];
      hash = AppendToken(hash, token);
      if (seen >= run.window) hash -= first_weight * AppendToken(0, oldest);
      oldest = token;
      if (++seen < run.window) continue;
      const int64_t start = begin * length + seen - run.window;
      while (next < part.end &&
             (standings[next] == Standing::kTrained || (next + 1) * length <= start)) {
        ++next;
      }
      if (next == part.end) return absl::OkStatus();
      // Looking a window up is the slow part, and is needless if it could mark nothing.
      if (next > sample || !run.trained.Contains(hash)) continue;
      while (next <= sample && next < part.end) standings[next++] = Standing::kTrained;
    }
  }
  return absl::OkStatus();
}

absl::Status MarkAllOverlaps(const Column& inputs, const SampleHistory::Run& run,
                             std::vector<Standing>& standings) {
  const int64_t samples = std::ssize(standings);
  if (run.window > samples * inputs.sample_elements()) return absl::OkStatus();
  // A part is long beside the margins that are read around it.
  const int64_t each = 256 * (run.window / inputs.sample_elements() + 1);
  return ParallelFor(DivideRoundingUp(samples, each), AvailableCores(), [&](int64_t i) {
    return MarkOverlaps(inputs, run, {i * each, std::min((i + 1) * each, samples)}, standings);
  });
}

bool IsInAny(EarlierRuns runs, SampleSet SampleHistory::Run::* set, uint64_t hash) {
  return std::ranges::any_of(runs, [&](const auto& run) { return (run.*set).Contains(hash); });
}

// A mistaken sample is only kept from evaluation, so a large set may be less exact. Windows are
// looked up once for each token, so theirs may not.
SampleSet SetOf(std::span<const uint64_t> hashes, SampleKind kind) {
  constexpr int64_t kFewestBits = 10;
  constexpr int64_t kMostBits = 32;
  constexpr int64_t kSmallSetBits = 1 << 20;
  const int64_t affordable = kSmallSetBits / std::max<int64_t>(std::ssize(hashes), 1);
  return SampleSet::Of(hashes, kind == SampleKind::kWindow
                                   ? kMostBits
                                   : std::clamp(affordable, kFewestBits, kMostBits));
}

}  // namespace

absl::StatusOr<std::vector<Standing>> FindStandings(const Column& inputs, SampleKind kind,
                                                    EarlierRuns earlier) {
  LS_TRY_ASSIGN(const std::vector<uint64_t> hashes, HashSamples(inputs, kind));
  std::vector<Standing> standings;
  standings.reserve(hashes.size());
  for (const uint64_t hash : hashes) {
    standings.push_back(IsInAny(earlier, &SampleHistory::Run::trained, hash)    ? Standing::kTrained
                        : IsInAny(earlier, &SampleHistory::Run::held_out, hash) ? Standing::kHeldOut
                                                                                : Standing::kNew);
  }
  for (const SampleHistory::Run& run : earlier) {
    if (kind == SampleKind::kWindow && run.window > 0)
      LS_TRY(MarkAllOverlaps(inputs, run, standings));
  }
  return standings;
}

absl::StatusOr<SampleHistory::Run> DescribeRun(const Column& trained, const Column* held_out,
                                               SampleKind kind, EarlierRuns earlier) {
  LS_TRY_ASSIGN(std::vector<uint64_t> hashes, HashSamples(trained, kind));
  std::erase_if(
      hashes, [&](uint64_t hash) { return IsInAny(earlier, &SampleHistory::Run::trained, hash); });
  SampleHistory::Run run = {.trained = SetOf(hashes, kind),
                            .window = kind == SampleKind::kWindow ? trained.sample_elements() : 0};
  if (held_out == nullptr) return run;
  LS_TRY_ASSIGN(hashes, HashSamples(*held_out, kind));
  run.held_out = SetOf(hashes, kind);
  return run;
}

}  // namespace lockstep
