#include "launcher/profile/trace.h"

#include <algorithm>

#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using OrderedJson = nlohmann::ordered_json;
using Kind = Timeline::Kind;

// Collectives have a track of their own, as they may overlap ops.
constexpr int kWorkTrack = 1;
constexpr int kCollectiveTrack = 2;

class TraceWriter {
 public:
  void AddRank(const Profile& profile, int rank) {
    const RankProfile& own = profile.ranks[rank];
    rank_ = rank;
    AddName("process_name", kWorkTrack, absl::StrCat("rank ", rank, " on ", own.host));
    AddName("thread_name", kWorkTrack, "steps");
    AddName("thread_name", kCollectiveTrack, "collectives");
    int64_t step = own.first_step;
    size_t collectives = 0;
    for (const Timeline::Span& span : own.recording.spans) {
      const Timeline::Label& label = own.LabelOf(span);
      if (label.kind == Kind::kStep) AddSlice("step", label.name, span, {{"step", step++}});
      if (label.kind == Kind::kData) AddSlice("data", label.name, span);
      if (label.kind == Kind::kOp) AddOp(label, span);
      if (label.kind == Kind::kCollective)
        AddCollective(label, span, profile.arrivals[collectives++]);
    }
  }

  std::string Finish() const { return "{\"traceEvents\":[\n" + events_ + "\n]}\n"; }

 private:
  void AddOp(const Timeline::Label& label, const Timeline::Span& span) {
    OrderedJson arguments = {{"shapes", label.detail}};
    if (label.flops > 0 && span.end > span.start) {
      arguments["gflops"] = std::round(label.flops / static_cast<double>(span.end - span.start));
    }
    AddSlice("op", label.name, span, arguments);
  }

  void AddCollective(const Timeline::Label& label, const Timeline::Span& span, int64_t arrival) {
    const int64_t together = std::min(arrival, span.end);
    if (together > span.start) {
      AddSlice("waiting", "waiting", {0, span.start, together}, OrderedJson::object(),
               kCollectiveTrack);
    }
    AddSlice("communication", label.name, {0, together, span.end}, OrderedJson::object(),
             kCollectiveTrack);
  }

  void AddSlice(const char* category, const std::string& name, const Timeline::Span& span,
                const OrderedJson& arguments = OrderedJson::object(), int track = kWorkTrack) {
    Add(track, {{"ph", "X"},
                {"cat", category},
                {"name", name},
                {"ts", static_cast<double>(span.start) / 1e3},
                {"dur", static_cast<double>(span.end - span.start) / 1e3},
                {"args", arguments}});
  }

  void AddName(const char* of, int track, const std::string& name) {
    Add(track, {{"ph", "M"}, {"name", of}, {"args", {{"name", name}}}});
  }

  // Perfetto treats process 0 as the idle process, and expects thread ids to be unique across
  // processes.
  void Add(int track, OrderedJson event) {
    event["pid"] = rank_ + 1;
    event["tid"] = 100'000 * track + rank_;
    absl::StrAppend(
        &events_, events_.empty() ? "" : ",\n",
        event.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace));
  }

  int rank_ = 0;
  std::string events_;
};

}  // namespace

std::string FormatTrace(const Profile& profile) {
  TraceWriter writer;
  for (int rank = 0; rank < std::ssize(profile.ranks); ++rank) writer.AddRank(profile, rank);
  return writer.Finish();
}

}  // namespace lockstep
