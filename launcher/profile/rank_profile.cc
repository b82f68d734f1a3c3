#include "launcher/profile/rank_profile.h"

#include <algorithm>
#include <map>

namespace lockstep {
namespace {

using Kind = Timeline::Kind;
using Span = Timeline::Span;

// What lies between steps, such as an evaluation, goes too.
void KeepSteps(RankProfile& rank, int64_t count) {
  std::vector<Span> steps = rank.SpansOf(Kind::kStep);
  steps.resize(count);
  std::erase_if(rank.recording.spans, [&](const Span& span) {
    const auto step = std::ranges::lower_bound(steps, span.end, {}, &Span::end);
    return step == steps.end() || span.start < step->start;
  });
}

// Ranks leave a collective at nearly the same moment, which ties their clocks together.
int64_t EstimateClockLead(const RankProfile& rank, const RankProfile& reference) {
  const std::vector<Span> own = rank.SpansOf(Kind::kCollective);
  const std::vector<Span> theirs = reference.SpansOf(Kind::kCollective);
  std::vector<int64_t> leads(std::min(own.size(), theirs.size()));
  for (size_t i = 0; i < leads.size(); ++i) leads[i] = own[i].end - theirs[i].end;
  std::ranges::sort(leads);
  return leads.empty() ? 0 : leads[leads.size() / 2];
}

void PutOnOneClock(std::vector<RankProfile>& ranks) {
  std::map<std::string, int64_t> leads = {{ranks.front().clock, 0}};
  int64_t origin = INT64_MAX;
  for (const RankProfile& rank : ranks) {
    if (!leads.contains(rank.clock)) leads[rank.clock] = EstimateClockLead(rank, ranks.front());
    origin = std::min(origin, rank.SpansOf(Kind::kStep).front().start - leads[rank.clock]);
  }
  for (RankProfile& rank : ranks) {
    const int64_t shift = origin + leads[rank.clock];
    for (Span& span : rank.recording.spans)
      span = {span.label, span.start - shift, span.end - shift};
  }
}

}  // namespace

std::vector<Span> RankProfile::SpansOf(Kind kind) const {
  std::vector<Span> spans = recording.spans;
  std::erase_if(spans, [&](const Span& span) { return LabelOf(span).kind != kind; });
  return spans;
}

absl::StatusOr<Profile> CombineProfiles(std::vector<RankProfile> ranks) {
  Profile profile = {.ranks = std::move(ranks), .steps = INT64_MAX};
  for (const RankProfile& rank : profile.ranks)
    profile.steps = std::min(profile.steps, std::ssize(rank.SpansOf(Kind::kStep)));
  if (profile.steps == 0) {
    return absl::ResourceExhaustedError(
        "one step has more ops than a profile holds; profile a smaller train.batch_size");
  }
  for (RankProfile& rank : profile.ranks) KeepSteps(rank, profile.steps);
  PutOnOneClock(profile.ranks);
  for (const RankProfile& rank : profile.ranks) {
    const std::vector<Span> calls = rank.SpansOf(Kind::kCollective);
    profile.arrivals.resize(std::max(profile.arrivals.size(), calls.size()));
    for (size_t i = 0; i < calls.size(); ++i) {
      profile.arrivals[i] = std::max(profile.arrivals[i], calls[i].start);
    }
  }
  return profile;
}

}  // namespace lockstep
