#include "core/state/mover.h"

#include <algorithm>

#include "core/base/random.h"
#include "core/device/checksum.h"

namespace lockstep {

absl::StatusOr<Mover> Mover::Create(const RankContext& rank, Stream& stream,
                                    bool sources_are_on_host, size_t most_bytes) {
  Mover mover(rank.communicator, rank.device, stream);
  const size_t ranks = rank.communicator.size();
  mover.sources_are_on_host_ = sources_are_on_host;
  mover.round_bytes_ = AlignUp(std::min(kBoxBytes, most_bytes) / ranks + 1);
  LS_TRY_ASSIGN(mover.outbox_, rank.device.Allocate(ranks * mover.round_bytes_));
  LS_TRY_ASSIGN(mover.inbox_, rank.device.Allocate(ranks * mover.round_bytes_));
  return mover;
}

void Mover::Plan(int from, const char* source, int to, char* target, size_t bytes) {
  const uint64_t move = moves_++;
  planned_[{from, to}] += bytes;
  if (from == communicator_.rank()) {
    char* const data = const_cast<char*>(source);
    outgoing_[to].emplace_back(data, bytes);
    if (sources_are_on_host_) {
      balance_ += Derive(Checksum(data, bytes), move);
    } else {
      on_device_.push_back({data, bytes, move, /*is_source=*/true});
    }
  }
  if (to == communicator_.rank()) {
    incoming_[from].emplace_back(target, bytes);
    on_device_.push_back({target, bytes, move, /*is_source=*/false});
  }
}

std::vector<size_t> Mover::TakeRound(std::vector<Queue>& queues,
                                     std::vector<std::span<char>>& parts) const {
  std::vector<size_t> sizes;
  for (Queue& queue : queues) {
    size_t& taken = sizes.emplace_back();
    while (!queue.empty() && taken < round_bytes_) {
      std::span<char>& next = queue.front();
      parts.push_back(next.first(std::min(next.size(), round_bytes_ - taken)));
      taken += parts.back().size();
      next = next.subspan(parts.back().size());
      if (next.empty()) queue.pop_front();
    }
  }
  return sizes;
}

absl::Status Mover::Flush() {
  const int self = communicator_.rank();
  Queue own = std::exchange(outgoing_[self], {});
  for (const std::span<char> target : std::exchange(incoming_[self], {})) {
    LS_TRY(stream_.Copy(target.data(), own.front().data(), target.size()));
    own.pop_front();
  }
  size_t longest = 0;
  for (const auto& [pair, bytes] : std::exchange(planned_, {})) {
    if (pair.first != pair.second) longest = std::max(longest, bytes);
  }
  for (size_t moved = 0; moved < longest; moved += round_bytes_) {
    std::vector<std::span<char>> sources;
    std::vector<std::span<char>> targets;
    const std::vector<size_t> sent = TakeRound(outgoing_, sources);
    const std::vector<size_t> received = TakeRound(incoming_, targets);
    for (char* next = outbox_.data(); const std::span<char> source : sources)
      LS_TRY(stream_.Copy(std::exchange(next, next + source.size()), source.data(), source.size()));
    LS_TRY(stream_.Synchronize());
    LS_TRY(communicator_.AllToAll(outbox_.data(), sent, inbox_.data(), received));
    for (const char* next = inbox_.data(); const std::span<char> target : targets)
      LS_TRY(stream_.Copy(target.data(), std::exchange(next, next + target.size()), target.size()));
  }
  return stream_.Synchronize();
}

absl::StatusOr<uint64_t> Mover::Balance() {
  LS_TRY_ASSIGN(const Buffer results, device_.AllocatePinned(on_device_.size() * sizeof(uint64_t)));
  uint64_t* const checksums = results.as<uint64_t>();
  for (size_t i = 0; i < on_device_.size(); ++i)
    LS_TRY(stream_.Checksum(on_device_[i].data, on_device_[i].bytes, checksums + i));
  LS_TRY(stream_.Synchronize());
  uint64_t balance = balance_;
  for (size_t i = 0; i < on_device_.size(); ++i) {
    const uint64_t term = Derive(checksums[i], on_device_[i].move);
    balance += on_device_[i].is_source ? term : -term;
  }
  return balance;
}

}  // namespace lockstep
