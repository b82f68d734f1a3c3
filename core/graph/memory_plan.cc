#include "core/graph/memory_plan.h"

#include <algorithm>
#include <optional>

#include "core/base/arithmetic.h"

namespace lockstep {
namespace {

// A block is workspace memory that one value, or a chain of values computed in place, holds from
// the step `first` to the step `last`. A step is a position in MemoryPlan::nodes.
struct Block {
  size_t bytes;
  size_t first;
  size_t last;
  size_t offset = 0;
};

// Places the largest blocks first, each at the lowest offset that is free for its whole life.
// Returns the total size.
size_t AssignOffsets(std::vector<Block>& blocks) {
  std::vector<Block*> by_size;
  by_size.reserve(blocks.size());
  for (Block& block : blocks) by_size.push_back(&block);
  std::ranges::stable_sort(by_size, std::greater<>(), &Block::bytes);
  std::vector<const Block*> by_offset;
  size_t total = 0;
  for (Block* block : by_size) {
    for (const Block* other : by_offset) {
      if (other->last < block->first || block->last < other->first) continue;
      if (block->offset + block->bytes <= other->offset) break;
      block->offset = std::max(block->offset, other->offset + other->bytes);
    }
    by_offset.insert(std::ranges::upper_bound(by_offset, block->offset, {}, &Block::offset), block);
    total = std::max(total, block->offset + block->bytes);
  }
  return total;
}

class Planner {
 public:
  explicit Planner(const Graph& graph)
      : graph_(graph),
        external_(graph.values().size()),
        last_use_(graph.values().size()),
        block_of_(graph.values().size(), -1) {}

  MemoryPlan Plan() && {
    plan_.nodes = graph_.LiveNodes();
    PlaceExternalValues();
    FindLastUses();
    AssignBlocks();
    plan_.workspace_bytes = AssignOffsets(blocks_);
    for (const Value& value : graph_.values()) {
      const int block = block_of_[value.storage];
      const Location in_workspace = {kWorkspacePort, block < 0 ? 0 : blocks_[block].offset};
      plan_.locations.push_back(external_[value.storage].value_or(in_workspace));
    }
    return std::move(plan_);
  }

 private:
  ValueId StorageOf(ValueId id) const { return graph_.value(id).storage; }
  const Node& NodeAt(size_t step) const { return graph_.nodes()[plan_.nodes[step]]; }

  void CheckBound(ValueId id) const {
    const Value& storage = graph_.value(StorageOf(id));
    CHECK(storage.producer >= 0 || storage.binding) << "input " << id << " is not bound";
  }

  void PlaceExternalValues() {
    for (size_t id = 0; id < external_.size(); ++id) external_[id] = graph_.values()[id].binding;
    for (const auto& [value, location, adds] : graph_.results()) {
      CheckBound(value);
      std::optional<Location>& place = external_[StorageOf(value)];
      if (place) {
        plan_.copies.push_back({location, *place, graph_.spec(value).bytes()});
      } else {
        place = location;
      }
    }
  }

  void FindLastUses() {
    for (size_t step = 0; step < plan_.nodes.size(); ++step) {
      for (const ValueId input : NodeAt(step).inputs) {
        CheckBound(input);
        last_use_[StorageOf(input)] = step;
      }
      for (const ValueId output : NodeAt(step).outputs) last_use_[output] = step;
    }
  }

  // Returns the block of an input that dies at this step and that output 0 may overwrite, or -1.
  int BlockToReuse(size_t step) const {
    const Node& node = NodeAt(step);
    for (const int index : node.def->may_overwrite) {
      if (index >= std::ssize(node.inputs)) continue;  // Only the fused op has that input.
      const ValueId input = StorageOf(node.inputs[index]);
      const auto reads =
          std::ranges::count(node.inputs, input, [&](ValueId id) { return StorageOf(id); });
      if (block_of_[input] >= 0 && last_use_[input] == step && reads == 1 &&
          graph_.spec(input).bytes() == graph_.spec(node.outputs.front()).bytes()) {
        return block_of_[input];
      }
    }
    return -1;
  }

  void AssignBlocks() {
    for (size_t step = 0; step < plan_.nodes.size(); ++step) {
      for (const ValueId output : NodeAt(step).outputs) {
        if (external_[output]) continue;
        int block = output == NodeAt(step).outputs.front() ? BlockToReuse(step) : -1;
        if (block < 0) {
          block = static_cast<int>(blocks_.size());
          blocks_.push_back({.bytes = AlignUp(graph_.spec(output).bytes()), .first = step});
        }
        blocks_[block].last = last_use_[output];
        block_of_[output] = block;
      }
    }
  }

  const Graph& graph_;
  MemoryPlan plan_;
  std::vector<Block> blocks_;
  // These three are indexed by storage.
  std::vector<std::optional<Location>> external_;
  std::vector<size_t> last_use_;
  std::vector<int> block_of_;
};

}  // namespace

MemoryPlan PlanMemory(const Graph& graph) { return Planner(graph).Plan(); }

}  // namespace lockstep
