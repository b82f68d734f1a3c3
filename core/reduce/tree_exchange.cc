#include "core/reduce/tree_exchange.h"

#include <algorithm>
#include <array>

#include "core/graph/autodiff.h"

namespace lockstep {
namespace {

constexpr int kInboxPort = 0;
constexpr int kOutboxPort = 1;
constexpr size_t kWindowBytes = 2 << 20;

absl::StatusOr<ValueId> SumOf(Range node, const std::vector<Range>& inbox, const TensorSpec& slice,
                              Graph& graph) {
  if (const auto found = std::ranges::find(inbox, node); found != inbox.end()) {
    return graph.Input(slice, Location{kInboxPort, (found - inbox.begin()) * slice.bytes()});
  }
  LS_TRY_ASSIGN(const SumOps* ops, graph.registry().Find<SumOps>(SumOps::kName));
  LS_TRY_ASSIGN(const ValueId left, SumOf({node.begin, SplitOf(node)}, inbox, slice, graph));
  LS_TRY_ASSIGN(const ValueId right, SumOf({SplitOf(node), node.end}, inbox, slice, graph));
  return graph.Apply(ops->add, {left, right});
}

}  // namespace

size_t TreeExchange::PaddedBytes(const TensorSpec& bucket, int ranks) {
  return AlignUp(bucket.bytes(), ranks * kTensorAlignment);
}

TreeExchange::Layout TreeExchange::Arrange(Share share, int64_t batch_size) {
  Layout layout;
  for (share.rank = 0; share.rank < share.ranks; ++share.rank) {
    layout.parts.push_back(SumPlan(share, batch_size).parts());
    layout.passes = std::max<int>(layout.passes, layout.parts.back().size());
  }
  for (int pass = 0; pass < layout.passes; ++pass) {
    for (const std::vector<Range>& parts : layout.parts) {
      if (pass < std::ssize(parts)) layout.inbox.push_back(parts[pass]);
    }
  }
  return layout;
}

absl::StatusOr<std::unique_ptr<TreeExchange>> TreeExchange::Create(
    const Registry& registry, const RankContext& rank, std::span<const TensorSpec> buckets,
    const Share& share, const std::set<int64_t>& batch_sizes) {
  std::unique_ptr<TreeExchange> exchange(new TreeExchange(rank.communicator));
  size_t inbox_bytes = 0;
  size_t outbox_bytes = 0;
  size_t workspace_bytes = 0;
  for (const int64_t batch_size : batch_sizes) {
    Layout& layout = exchange->layouts_[batch_size] = Arrange(share, batch_size);
    exchange->most_parts_ = std::max(exchange->most_parts_, layout.passes);
    for (const TensorSpec& bucket : buckets) {
      size_t offset = 0;
      while (const size_t slice = exchange->SliceBytes(bucket, offset)) {
        layout.finish.try_emplace({bucket.dtype, slice});
        offset += slice * share.ranks;
      }
    }
    const Range root = {0, DivideRoundingUp(batch_size, share.micro_batch_size)};
    for (auto& [kind, program] : layout.finish) {
      const auto [dtype, bytes] = kind;
      const TensorSpec slice = {dtype, {static_cast<int64_t>(bytes / SizeOf(dtype))}};
      Graph graph(registry);
      LS_TRY_ASSIGN(const ValueId total, SumOf(root, layout.inbox, slice, graph));
      graph.Store(total, {kOutboxPort});
      LS_TRY_ASSIGN(program, Program::Compile(graph, rank.device, rank.timeline));
      inbox_bytes = std::max(inbox_bytes, layout.inbox.size() * bytes);
      outbox_bytes = std::max(outbox_bytes, bytes);
      workspace_bytes = std::max(workspace_bytes, program.workspace_bytes());
    }
  }
  LS_TRY_ASSIGN(exchange->stream_, rank.device.NewStream("tree"));
  LS_TRY_ASSIGN(exchange->inbox_, Region::OnDevice(rank.device, inbox_bytes));
  LS_TRY_ASSIGN(Buffer outbox, rank.communicator.Allocate(outbox_bytes));
  LS_TRY_ASSIGN(exchange->outbox_, Region::Over(rank.device, std::move(outbox)));
  LS_TRY_ASSIGN(exchange->workspace_, rank.device.Allocate(workspace_bytes));
  return exchange;
}

size_t TreeExchange::SliceBytes(const TensorSpec& bucket, size_t offset) const {
  const int ranks = communicator_.size();
  return std::min(AlignUp(kWindowBytes / ranks), (PaddedBytes(bucket, ranks) - offset) / ranks);
}

absl::Status TreeExchange::Reduce(const TensorSpec& bucket, int64_t batch_size,
                                  std::span<Region> slots) {
  Layout& layout = layouts_.at(batch_size);
  size_t offset = 0;
  while (const size_t slice = SliceBytes(bucket, offset)) {
    LS_TRY(Collect(layout, slots, offset, slice));
    Program& finish = layout.finish.at({bucket.dtype, slice});
    LS_TRY(finish.Run(*stream_, workspace_, std::array{&inbox_, &outbox_}));
    LS_TRY(outbox_.AwaitIdle());
    LS_TRY(communicator_.AllGather(outbox_.data(), slots.front().data() + offset, slice));
    offset += slice * communicator_.size();
  }
  return stream_->Synchronize();  // The stream is idle, but a profile gets its times only now.
}

absl::Status TreeExchange::Collect(const Layout& layout, std::span<Region> slots, size_t offset,
                                   size_t slice) {
  LS_TRY(inbox_.AwaitIdle());
  char* next = inbox_.data();
  for (int pass = 0; pass < layout.passes; ++pass) {
    size_t arriving = 0;
    for (int rank = 0; rank < communicator_.size(); ++rank) {
      received_[rank] = pass < std::ssize(layout.parts[rank]) ? slice : 0;
      arriving += received_[rank];
    }
    std::ranges::fill(sent_, received_[communicator_.rank()]);
    LS_TRY(slots[pass].AwaitIdle());
    LS_TRY(communicator_.AllToAll(slots[pass].data() + offset, sent_, next, received_));
    next += arriving;
  }
  return absl::OkStatus();
}

}  // namespace lockstep
