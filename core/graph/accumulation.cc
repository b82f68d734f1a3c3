#include "core/graph/accumulation.h"

#include <algorithm>
#include <map>

#include "core/graph/autodiff.h"

namespace lockstep {
namespace {

class InPlaceSummer {
 public:
  InPlaceSummer(Graph& graph, const std::string& add)
      : graph_(graph),
        add_(add),
        nodes_(graph.TakeLiveNodes()),
        producers_(graph.values().size(), -1),
        reads_(graph.values().size()) {
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      for (const ValueId input : nodes_[index].inputs) ++reads_[StorageOf(input)];
      for (const ValueId output : nodes_[index].outputs) producers_[output] = index;
    }
    for (const Graph::Result& result : graph.results()) ++reads_[StorageOf(result.value)];
  }

  void Run() {
    std::vector<Graph::Result> partial_sums;
    for (Graph::Result result : graph_.TakeResults()) {
      std::vector<ValueId*> chain = ChainOf(result.value);
      if (result.adds) {
        *chain.back() = AddToLocation(*chain.back(), result.location);
      } else if (chain.size() > 1 && (ProducerOf(*chain.back()) < 0 || HoldsInput(result))) {
        chain.resize(1);
      }
      graph_.Store(result.value, result.location);
      for (const ValueId* sum : std::span(chain).subspan(1))
        partial_sums.push_back({*sum, result.location});
    }
    for (const Graph::Result& sum : partial_sums) graph_.Store(sum.value, sum.location);
    for (int index = -1; index < std::ssize(nodes_); ++index) {
      if (index >= 0) graph_.Append(std::move(nodes_[index]));
      for (Node& addition : additions_[index]) graph_.Append(std::move(addition));
    }
  }

 private:
  ValueId StorageOf(ValueId id) const { return graph_.value(id).storage; }
  int ProducerOf(ValueId id) const { return producers_[StorageOf(id)]; }

  // For ((a + b) + c), returns the places that name the whole, (a + b) and a. It stops at a value
  // that is needed for anything else.
  std::vector<ValueId*> ChainOf(ValueId& sum) {
    std::vector<ValueId*> chain = {&sum};
    while (reads_[StorageOf(*chain.back())] == 1) {
      const int producer = ProducerOf(*chain.back());
      if (producer < 0 || nodes_[producer].op != add_) break;
      ValueId& first = nodes_[producer].inputs.front();
      if (reads_[StorageOf(first)] != 1) break;
      chain.push_back(&first);
    }
    return chain;
  }

  bool HoldsInput(const Graph::Result& result) const {
    const Location at = result.location;
    const size_t end = at.offset + graph_.spec(result.value).bytes();
    return std::ranges::any_of(graph_.values(), [&](const Value& value) {
      return value.binding && value.binding->port == at.port && value.binding->offset < end &&
             at.offset < value.binding->offset + value.spec.bytes();
    });
  }

  ValueId AddToLocation(ValueId term, Location location) {
    const TensorSpec spec = graph_.spec(term);
    CHECK(spec.dtype == DType::kF32 || spec.dtype == DType::kF64) << "cannot add to a location";
    const int producer = ProducerOf(term);
    const ValueId held = graph_.Input(spec, location);
    const ValueId sum = graph_.NewValue(spec);
    additions_[producer].push_back({add_,
                                    *graph_.registry().Find<OpDef>(add_),
                                    {held, term},
                                    {sum},
                                    {},
                                    producer >= 0 && nodes_[producer].is_backward});
    return sum;
  }

  Graph& graph_;
  const std::string& add_;
  std::vector<Node> nodes_;
  // These two are indexed by storage.
  std::vector<int> producers_;
  std::vector<int> reads_;
  std::map<int, std::vector<Node>> additions_;  // By the node that they follow, or -1.
};

}  // namespace

Graph Accumulating(Graph graph, int first_port) {
  for (const auto& [value, location, adds] : graph.TakeResults())
    location.port < first_port ? graph.Store(value, location) : graph.AddTo(value, location);
  return graph;
}

Graph SumInPlace(Graph graph) {
  const auto ops = graph.registry().Find<SumOps>(SumOps::kName);
  if (ops.ok()) {
    InPlaceSummer(graph, (*ops)->add).Run();
  } else {
    CHECK(std::ranges::none_of(graph.results(), &Graph::Result::adds)) << ops.status();
  }
  return graph;
}

}  // namespace lockstep
