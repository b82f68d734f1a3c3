#include "core/graph/recompute.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "absl/functional/function_ref.h"
#include "core/graph/memory_plan.h"
#include "core/graph/work.h"

namespace lockstep {
namespace {

// When a value's memory is in use. A step is a position among the live nodes.
struct Lifetime {
  int first = -1;         // -1 for the graph's inputs.
  int last_forward = -1;  // The last forward step that touches it.
  int first_backward = -1;
  int last = -1;
  int64_t bytes = 0;  // In the workspace, where neither inputs nor results lie.
};

// A graph's live nodes, and the lifetimes of their values.
struct Steps {
  explicit Steps(Graph& graph) : nodes(graph.TakeLiveNodes()), lifetimes(graph.values().size()) {
    backward = static_cast<int>(std::ranges::find_if(nodes, &Node::is_backward) - nodes.begin());
    const auto touch = [&](Lifetime& lifetime, int step) {
      lifetime.last = step;
      if (step < backward) lifetime.last_forward = step;
      if (step >= backward && lifetime.first_backward < 0) lifetime.first_backward = step;
    };
    for (int step = 0; step < std::ssize(nodes); ++step) {
      for (const ValueId input : nodes[step].inputs)
        touch(lifetimes[graph.value(input).storage], step);
      for (const ValueId output : nodes[step].outputs) {
        lifetimes[output].first = step;
        lifetimes[output].bytes = static_cast<int64_t>(graph.spec(output).bytes());
        touch(lifetimes[output], step);
      }
    }
    for (const Graph::Result& result : graph.results())
      lifetimes[graph.value(result.value).storage].bytes = 0;
  }

  // Whether forward leaves the value in the workspace for backward.
  bool IsSaved(const Lifetime& value) const {
    return value.bytes > 0 && value.first < backward && value.last >= backward;
  }

  std::vector<Node> nodes;
  std::vector<Lifetime> lifetimes;  // By storage.
  int backward;                     // The first step of the backward pass.
};

// Chooses the steps at which segments begin.
//
// While backward works on a segment, the workspace holds what it would hold without this pass,
// except that of the earlier segments' values it has only those that cross a cut. For a given peak,
// dynamic programming finds the cuts that keep the fewest bytes, and bisection finds the lowest
// peak that can be met.
class CutChooser {
 public:
  CutChooser(const Graph& graph, const Steps& steps) : graph_(graph), steps_(steps) {
    FindPlaces();
    MeasureSegments();
  }

  std::vector<int> Choose() const {
    int64_t too_low = 0;
    int64_t enough = segments_.front().back().peak;
    while (enough - too_low > 1 + enough / 1024) {
      const int64_t middle = std::midpoint(too_low, enough);
      (CutsWithin(middle).empty() ? too_low : enough) = middle;
    }
    return CutsWithin(enough);
  }

 private:
  // The search takes time in the square of this.
  static constexpr int kMostPlaces = 256;

  struct Segment {
    int64_t peak = 0;   // Beyond what the earlier cuts keep.
    int64_t keeps = 0;  // The bytes of its own values that cross its end.
  };

  // Returns the first step that may be repeated. Frozen layers at the start of a model save nothing
  // for backward, so repeating their products would only take time.
  int FindStart() const {
    int start = steps_.backward;
    for (const Lifetime& value : steps_.lifetimes) {
      if (steps_.IsSaved(value)) start = std::min(start, value.first);
    }
    const auto multiplies = [](const Node& node) { return node.def->flops != nullptr; };
    return std::ranges::any_of(std::span(steps_.nodes).first(start), multiplies) ? start : 0;
  }

  // Takes from each run of steps the one that the fewest bytes cross.
  void FindPlaces() {
    const int end = steps_.backward;
    std::vector<int64_t> crossing(end + 1);
    for (const Lifetime& value : steps_.lifetimes) {
      if (value.bytes == 0 || value.first >= end) continue;
      crossing[value.first + 1] += value.bytes;
      crossing[value.last_forward + 1] -= value.bytes;
    }
    std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
    places_ = {FindStart()};
    const int run = (end - places_.front()) / kMostPlaces + 1;
    for (int step = places_.front() + 1; step < end; step += run) {
      const auto candidates = std::span(crossing).subspan(step, std::min(run, end - step));
      places_.push_back(
          step + static_cast<int>(std::ranges::min_element(candidates) - candidates.begin()));
    }
    places_.push_back(end);
  }

  // Returns the index of the last place that is not after `step`, or else 0.
  size_t PlaceOf(int step) const {
    return std::max<ptrdiff_t>(std::ranges::upper_bound(places_, step) - places_.begin() - 1, 0);
  }

  // Returns the bytes in use at each step, without this pass.
  std::vector<int64_t> CountLiveBytes() const {
    std::vector<int64_t> live(steps_.nodes.size() + 1);
    for (const Lifetime& value : steps_.lifetimes) {
      if (value.bytes == 0) continue;
      live[value.first] += value.bytes;
      live[value.last + 1] -= value.bytes;
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    for (int step = 0; step < std::ssize(steps_.nodes); ++step) {
      const Node& node = steps_.nodes[step];
      const int64_t bytes = steps_.lifetimes[node.outputs.front()].bytes;
      const auto is_overwritten = [&](int index) {
        if (index >= std::ssize(node.inputs)) return false;
        const Lifetime& input = steps_.lifetimes[graph_.value(node.inputs[index]).storage];
        return input.last == step && input.bytes == bytes;
      };
      if (std::ranges::any_of(node.def->may_overwrite, is_overwritten)) live[step] -= bytes;
    }
    return live;
  }

  // Returns for each place the most bytes in use while backward works on the steps from there to
  // the next place. Backward counts as working where the latest value that it still needs was made.
  std::vector<int64_t> FindHeights() const {
    std::vector<int> latest(steps_.nodes.size());
    for (const Lifetime& value : steps_.lifetimes) {
      if (steps_.IsSaved(value)) latest[value.last] = std::max(latest[value.last], value.first);
    }
    const std::vector<int64_t> live = CountLiveBytes();
    std::vector<int64_t> heights(places_.size());
    int working_on = 0;
    for (int step = static_cast<int>(latest.size()) - 1; step >= steps_.backward; --step) {
      working_on = std::max(working_on, latest[step]);
      int64_t& height = heights[PlaceOf(working_on)];
      height = std::max(height, live[step]);
    }
    return heights;
  }

  void MeasureSegments() {
    const size_t count = places_.size();
    segments_.assign(count, std::vector<Segment>(count));
    std::vector<int64_t> saved_before(count + 1);
    for (const Lifetime& value : steps_.lifetimes) {
      if (value.first < places_.front() || value.first >= steps_.backward) continue;
      const size_t from = PlaceOf(value.first);
      if (steps_.IsSaved(value)) saved_before[from + 1] += value.bytes;
      for (size_t to = from + 1; places_[to] <= value.last_forward; ++to)
        segments_[from][to].keeps += value.bytes;
    }
    std::partial_sum(saved_before.begin(), saved_before.end(), saved_before.begin());
    const std::vector<int64_t> heights = FindHeights();
    for (size_t from = count - 1; from-- > 0;) {
      int64_t height = 0;
      for (size_t to = from + 1; to < count; ++to) {
        height = std::max(height, heights[to - 1]);
        segments_[from][to].peak = height - saved_before[from];
        segments_[from][to].keeps += segments_[from + 1][to].keeps;
      }
    }
  }

  // Returns nothing if no cuts meet the peak. The last segment is not repeated, so it is made as
  // long as it can be.
  std::vector<int> CutsWithin(int64_t peak) const {
    const size_t end = places_.size() - 1;
    std::vector<std::optional<int64_t>> kept(end);
    std::vector<size_t> previous(end);
    kept.front() = 0;
    for (size_t from = 0; from < end; ++from) {
      if (!kept[from]) continue;
      const std::vector<Segment>& segments = segments_[from];
      if (*kept[from] + segments[end].peak <= peak) {
        std::vector<int> cuts = {places_[from]};
        for (size_t place = from; place > 0; place = previous[place])
          cuts.push_back(places_[previous[place]]);
        std::ranges::reverse(cuts);
        return cuts;
      }
      for (size_t to = from + 1; *kept[from] + segments[to].peak <= peak; ++to) {
        const int64_t bytes = *kept[from] + segments[to].keeps;
        if (kept[to] && *kept[to] <= bytes) continue;
        kept[to] = bytes;
        previous[to] = from;
      }
    }
    return {};
  }

  const Graph& graph_;
  const Steps& steps_;
  std::vector<int> places_;  // The steps at which a segment may begin, and then the end of forward.
  std::vector<std::vector<Segment>> segments_;  // By the places of its beginning and its end.
};

// Marks the inputs and results whose location another result takes over.
std::vector<bool> FindOverwritten(const Graph& graph) {
  std::map<std::pair<int, size_t>, int> stores;
  const auto stores_at = [&](Location at) -> int& { return stores[{at.port, at.offset}]; };
  for (const Graph::Result& result : graph.results()) ++stores_at(result.location);
  std::vector<bool> marks;
  for (const Value& value : graph.values())
    marks.push_back(value.binding && stores_at(*value.binding) > 0);
  for (const Graph::Result& result : graph.results()) {
    if (stores_at(result.location) > 1) marks[graph.value(result.value).storage] = true;
  }
  return marks;
}

// Marks the forward steps that would give the same values during backward.
std::vector<bool> FindRepeatable(const Graph& graph, const Steps& steps) {
  const std::vector<bool> may_change = FindOverwritten(graph);
  const auto may_have_changed = [&](ValueId id) -> bool {
    return may_change[graph.value(id).storage];
  };
  std::vector<bool> marks;
  for (const Node& node : std::span(steps.nodes).first(steps.backward))
    marks.push_back(!node.def->is_exchange && std::ranges::none_of(node.inputs, may_have_changed));
  return marks;
}

// Returns the values that cross no cut.
std::set<ValueId> FindValuesWithinSegments(const Graph& graph, const Steps& steps) {
  const std::vector<int> cuts = CutChooser(graph, steps).Choose();
  const std::vector<bool> is_repeatable = FindRepeatable(graph, steps);
  std::set<ValueId> values;
  for (int step = cuts.front(); step < cuts.back(); ++step) {
    if (!is_repeatable[step]) continue;
    const int next_cut = *std::ranges::upper_bound(cuts, step);
    for (const ValueId output : steps.nodes[step].outputs) {
      const Lifetime& value = steps.lifetimes[output];
      if (value.bytes > 0 && value.last_forward < next_cut) values.insert(output);
    }
  }
  return values;
}

// Returns the saved values that one cheap op gives from what is still at hand when they are needed,
// or none if those ops would move too many bytes.
std::set<ValueId> FindCheapValues(const Graph& graph, const Steps& steps,
                                  double spare_bytes_per_flop) {
  double spare_bytes = 0;
  for (const Node& node : steps.nodes) spare_bytes += spare_bytes_per_flop * FlopsOf(graph, node);
  const std::vector<bool> is_repeatable = FindRepeatable(graph, steps);
  std::set<ValueId> values;
  for (int step = 0; step < steps.backward; ++step) {
    const Node& node = steps.nodes[step];
    const Lifetime& value = steps.lifetimes[node.outputs.front()];
    const auto is_at_hand = [&](ValueId id) {
      const ValueId storage = graph.value(id).storage;
      const Lifetime& input = steps.lifetimes[storage];
      return input.bytes == 0 || (input.last >= value.first_backward && !values.contains(storage));
    };
    if (node.def->is_cheap && is_repeatable[step] && steps.IsSaved(value) &&
        std::ranges::all_of(node.inputs, is_at_hand)) {
      values.insert(node.outputs.front());
      spare_bytes -= static_cast<double>(OperandBytes(graph, node));
    }
  }
  if (spare_bytes < 0) values.clear();
  return values;
}

// Puts the nodes back into the graph, with copies among them that give the dropped values again.
class NodeCopier {
 public:
  NodeCopier(Graph& graph, const Steps& steps, const std::set<ValueId>& dropped)
      : graph_(graph), steps_(steps), copies_(steps.lifetimes.size(), kKept) {
    for (const ValueId value : dropped) copies_[value] = kDropped;
  }

  void Run() {
    for (const Node& node : std::span(steps_.nodes).first(steps_.backward)) graph_.Append(node);
    for (const Node& node : std::span(steps_.nodes).subspan(steps_.backward)) {
      for (const int step : StepsNeededBy(node)) AppendCopy(steps_.nodes[step]);
      graph_.Append(ReadingCopies(node));
    }
  }

 private:
  static constexpr ValueId kKept = -1;
  static constexpr ValueId kDropped = -2;  // And not yet computed again.

  ValueId StorageOf(ValueId id) const { return graph_.value(id).storage; }

  std::set<int> StepsNeededBy(const Node& reader) const {
    std::set<int> needed;
    std::vector<ValueId> wanted = reader.inputs;
    while (!wanted.empty()) {
      const ValueId value = StorageOf(wanted.back());
      wanted.pop_back();
      const int step = steps_.lifetimes[value].first;
      if (copies_[value] == kDropped && needed.insert(step).second)
        std::ranges::copy(steps_.nodes[step].inputs, std::back_inserter(wanted));
    }
    return needed;
  }

  Node ReadingCopies(Node node) {
    for (ValueId& input : node.inputs) {
      const ValueId copy = copies_[StorageOf(input)];
      if (copy != kKept) input = graph_.View(copy, graph_.spec(input).shape);
    }
    return node;
  }

  void AppendCopy(const Node& original) {
    Node node = ReadingCopies(original);
    node.is_backward = true;
    for (ValueId& output : node.outputs) {
      const ValueId copy = graph_.NewValue(graph_.spec(output));
      if (copies_[output] == kDropped) copies_[output] = copy;
      output = copy;
    }
    graph_.Append(std::move(node));
  }

  Graph& graph_;
  const Steps& steps_;
  std::vector<ValueId> copies_;  // By the original's storage.
};

// Recomputes the values that `choose` finds, if that saves memory.
Graph Drop(Graph graph, absl::FunctionRef<std::set<ValueId>(const Graph&, const Steps&)> choose) {
  Graph copied = graph;
  const Steps steps(copied);
  const auto is_saved = [&](const Lifetime& value) { return steps.IsSaved(value); };
  if (std::ranges::none_of(steps.lifetimes, is_saved)) return graph;
  const std::set<ValueId> dropped = choose(copied, steps);
  if (dropped.empty()) return graph;
  NodeCopier(copied, steps, dropped).Run();
  if (PlanMemory(copied).workspace_bytes < PlanMemory(graph).workspace_bytes) return copied;
  return graph;
}

}  // namespace

Graph Recompute(Graph graph) { return Drop(std::move(graph), FindValuesWithinSegments); }

Graph RecomputeCheapValues(Graph graph, double spare_bytes_per_flop) {
  return Drop(std::move(graph), [&](const Graph& copied, const Steps& steps) {
    return FindCheapValues(copied, steps, spare_bytes_per_flop);
  });
}

}  // namespace lockstep
