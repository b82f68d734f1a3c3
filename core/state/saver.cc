#include "core/state/saver.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

#include "core/reduce/ballot.h"
#include "core/reduce/checked_communicator.h"

namespace lockstep {
namespace {

// How long ranks wait for a live peer's disk.
constexpr absl::Duration kWriteTimeout = absl::Hours(1);

// What a rank tells the others before a snapshot.
struct SnapshotOffer {
  uint64_t hash;
  uint64_t memory;  // Its id, or 0 if the rank does not want it replaced.
};

template <typename T>
absl::StatusOr<std::vector<T>> GatherFrom(Communicator* peers, const T& own,
                                          std::string_view what) {
  return peers != nullptr ? CheckedCommunicator(*peers).Gather(own, what) : std::vector{own};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Saver>> Saver::Create(const StateLayout& layout,
                                                     SnapshotMemory memory, Device& device,
                                                     Write write,
                                                     ShardService::WriteShard write_shard) {
  std::unique_ptr<Saver> saver(
      new Saver(layout, std::move(memory), device, std::move(write), std::move(write_shard)));
  LS_TRY_ASSIGN(saver->checksums_,
                Region::Pinned(device, saver->memory_.pieces() * sizeof(uint64_t)));
  saver->thread_ = std::thread(&Saver::Serve, saver.get());
  return saver;
}

Saver::~Saver() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

std::optional<Saver::Held> Saver::held() const {
  const std::lock_guard lock(mutex_);
  return held_;
}

void Saver::Hold(const std::optional<Held>& held) {
  const std::lock_guard lock(mutex_);
  held_ = held;
  must_check_ = false;
}

void Saver::Inspect() {
  pinned_shards_.clear();
  std::optional<SnapshotLabel> label = memory_.label();
  if (!label || !memory_.Holds(label->whole)) return Hold(std::nullopt);
  const bool is_unsaved = label->order.has_files() && !memory_.is_saved();
  if (is_unsaved && layout_.is_sharded()) DropDamagedShards(memory_, layout_, label->shards);
  Hold(Held{.label = *label, .is_unsaved = is_unsaved});
}

absl::Status Saver::RollBack(Replica& replica) {
  Wait().IgnoreError();
  replica.Forget();
  const std::optional<Held> snapshot = held();
  if (snapshot && snapshot->label.order.position.audited) {
    auto [order, whole, shards] = snapshot->label;
    pinned_slice_ = {};  // The copy spans all slices.
    LS_TRY(replica.Restore(order.position, memory_.arena()));
    if (layout_.is_sharded()) {
      DropDamagedShards(memory_, layout_, shards);
      replica.shards()->Hold(shards.claim.deal, ShardsInSnapshot(memory_, layout_, shards));
    }
    // It is the copy that is checked, since the snapshot could change after any check of its own.
    const absl::StatusOr<std::span<const uint64_t>> checksums = ChecksumPieces(replica);
    if (checksums.ok() && SnapshotSlice::Of(*checksums, whole.pieces).hash == whole.hash)
      return absl::OkStatus();
    replica.Forget();
    LS_TRY(checksums.status());
  } else {
    memory_.RemoveLabel();  // The fault may have reached it, so its files must not be written.
  }
  Hold(std::nullopt);
  return absl::OkStatus();
}

void Saver::OrderCheckpoint(Range steps) {
  std::optional<Held> snapshot = held();
  if (!snapshot || !snapshot->label.shards.claim.is_whole()) return;
  SaveOrder& order = snapshot->label.order;
  const RunPosition& position = order.position;
  if (order.checkpoint || !position.audited || position.steps < steps.begin ||
      position.steps >= steps.end)
    return;
  order = {.position = position,
           .checkpoint = true,
           .best = order.best && snapshot->is_unsaved,
           .is_last = true};
  snapshot->is_unsaved = true;
  memory_.SetLabel(snapshot->label);
  Hold(snapshot);
}

void Saver::Attach(PeerChannel channel, Range writers) {
  const std::lock_guard lock(mutex_);
  channel_ = std::move(channel);
  writers_ = writers;
  status_ = absl::OkStatus();
  must_save_ = true;
  changed_.notify_all();
}

absl::Status Saver::KeepFirstCopy(Replica& replica, Communicator* peers) {
  if (!replica.position().audited) return absl::OkStatus();
  if (layout_.is_sharded()) return Save(replica, {replica.position()}, peers);
  const std::optional<Held> old = held();
  const bool is_needed = old && (old->is_unsaved || old->label.order.position.audited);
  LS_TRY_ASSIGN(const std::optional<Held> taken,
                Take(replica, {replica.position()}, peers, /*replaces=*/!is_needed));
  if (taken) Hold(taken);
  return absl::OkStatus();
}

absl::Status Saver::Save(Replica& replica, const SaveOrder& order, Communicator* peers) {
  const auto start = std::chrono::steady_clock::now();
  LS_TRY(Wait());
  LS_TRY_ASSIGN(
      std::optional<Held> taken,
      Take(replica, order, peers, /*replaces=*/order.position.audited || order.has_files()));
  if (!taken) return absl::OkStatus();
  // No rank may go past this state while one whose slice is missing could still be lost.
  if (peers != nullptr) LS_TRY(Ballot(*peers).Hold({}).status());
  taken->is_unsaved = order.has_files();
  taken->pause = absl::FromChrono(std::chrono::steady_clock::now() - start);
  const std::lock_guard lock(mutex_);
  held_ = taken;
  must_check_ = true;
  must_save_ = order.has_files();
  owes_checkpoint_ &= !order.checkpoint;
  changed_.notify_all();
  return absl::OkStatus();
}

// The device computes them, so that only a rank's own slice has to reach the host.
absl::StatusOr<std::span<const uint64_t>> Saver::ChecksumPieces(Replica& replica) {
  Stream& stream = replica.stream();
  Region& state = replica.variables().region();
  CHECK_EQ(state.size(), memory_.arena().size());
  const std::span checksums(checksums_.buffer().as<uint64_t>(), memory_.pieces());
  for (Region* region : {&state, &checksums_}) LS_TRY(region->BeginUse(stream));
  for (int64_t piece = 0; piece < memory_.pieces(); ++piece) {
    const Range bytes = memory_.BytesOf({piece, piece + 1});
    LS_TRY(stream.Checksum(state.data() + bytes.begin, bytes.size(), &checksums[piece]));
  }
  for (Region* region : {&state, &checksums_}) LS_TRY(region->EndUse(stream));
  LS_TRY(checksums_.AwaitIdle());
  return checksums;
}

// Compares the ranks' states. Those that pass `replaces` then divide the copy among them on each
// machine. The comparison is also what tells a rank that the others have stopped reading.
absl::StatusOr<std::optional<Saver::Held>> Saver::Take(Replica& replica, const SaveOrder& order,
                                                       Communicator* peers, bool replaces) {
  LS_TRY_ASSIGN(const std::span<const uint64_t> checksums, ChecksumPieces(replica));
  ShardChecksums own_shards;
  if (layout_.is_sharded()) {
    LS_TRY_ASSIGN(own_shards, ChecksumShards(*replica.shards()));
  }
  LS_TRY(replica.Verify());  // It comes last, so that it vouches for the checksums too.
  ShardCopies copies;
  if (layout_.is_sharded()) {
    LS_TRY_ASSIGN(copies, CompareShards(own_shards, order.position.steps, peers));
  }
  const SnapshotLabel label = {order, SnapshotSlice::Of(checksums, {0, memory_.pieces()}),
                               copies.of_machine};
  const SnapshotOffer own = {label.whole.hash, replaces ? memory_.id() : 0};
  LS_TRY_ASSIGN(const std::vector<SnapshotOffer> offers,
                GatherFrom(peers, own, "the hashes of the ranks' states"));
  std::vector<std::optional<uint64_t>> hashes;
  hashes.reserve(offers.size());
  for (const SnapshotOffer& offer : offers) hashes.emplace_back(offer.hash);
  LS_TRY(CheckCopiesAgree(hashes));
  if (!replaces) return std::nullopt;

  const auto sharers_below = [&](size_t end) {
    return std::ranges::count(std::span(offers).first(end), own.memory, &SnapshotOffer::memory);
  };
  const int64_t place = sharers_below(peers != nullptr ? peers->rank() : 0);
  const Range pieces = EvenShare(memory_.pieces(), sharers_below(offers.size()), place);
  Hold(std::nullopt);
  if (place == 0) memory_.SetLabel(label);
  LS_TRY(CopySlice(replica, pieces));
  if (layout_.is_sharded()) {
    ShardSet& set = replica.shards()->set();
    for (int shard = 0; place == 0 && shard < set.map().count(); ++shard) {
      if (!label.shards.claim.shards[shard]) memory_.Release(memory_.PlaceOf(set.map(), shard));
    }
    LS_TRY(CopyShards(set, copies.own, memory_, device_, replica.stream(), pinned_shards_));
  }
  return Held{
      .label = label, .own = SnapshotSlice::Of(checksums, pieces), .own_shards = copies.own};
}

absl::StatusOr<ShardCopies> Saver::CompareShards(const ShardChecksums& own, int64_t step,
                                                 Communicator* peers) const {
  LS_TRY_ASSIGN(std::vector<ShardHolding> holdings,
                GatherFrom(peers, ShardHolding{own, memory_.id()}, "the checksums of the shards"));
  if (peers != nullptr) return PlanShardCopies(holdings, peers->rank());
  const std::optional<Held> earlier = held();
  if (earlier && earlier->label.shards.claim.deal == own.claim.deal &&
      earlier->label.order.position.steps == step)
    holdings.push_back({earlier->label.shards, memory_.id()});
  return PlanShardCopies(holdings, 0);
}

absl::Status Saver::CopySlice(Replica& replica, Range pieces) {
  const Range bytes = memory_.BytesOf(pieces);
  if (bytes.size() == 0) return absl::OkStatus();
  const std::span<char> slice = memory_.arena().subspan(bytes.begin, bytes.size());
  if (pinned_slice_.data() != slice.data() || pinned_slice_.size() != slice.size()) {
    pinned_slice_ = {};  // The two may overlap.
    pinned_slice_ = device_.Pin(slice);
  }
  Stream& stream = replica.stream();
  Region& state = replica.variables().region();
  LS_TRY(state.BeginUse(stream));
  LS_TRY(stream.Copy(slice.data(), state.data() + bytes.begin, slice.size()));
  LS_TRY(state.EndUse(stream));
  return state.AwaitIdle();
}

absl::Status Saver::Wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !must_check_ && !must_save_ && !busy_; });
  return status_;
}

absl::Status Saver::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

bool Saver::is_busy() const {
  const std::lock_guard lock(mutex_);
  return must_check_ || must_save_ || busy_;
}

bool Saver::holds_unsaved_best() const {
  const std::optional<Held> snapshot = held();
  return snapshot && snapshot->is_unsaved && snapshot->label.order.best;
}

std::optional<int64_t> Saver::agreed_step() const {
  const std::optional<Held> snapshot = held();
  if (!snapshot || !snapshot->label.order.position.audited) return std::nullopt;
  return snapshot->label.order.position.steps;
}

bool Saver::owes_checkpoint() const {
  const std::lock_guard lock(mutex_);
  return owes_checkpoint_;
}

absl::Status Saver::Check(const SnapshotSlice& slice, int rank) const {
  return memory_.Holds(slice) ? absl::OkStatus() : DamageFault("a snapshot", rank);
}

absl::Status Saver::CheckOwnCopies(const Held& held, int rank) const {
  if (!held.own_shards.empty()) {
    const ShardChecksums& shards = held.label.shards;
    const ShardMap map(layout_, static_cast<int>(shards.claim.count));
    for (const int shard : held.own_shards) {
      if (!memory_.Holds(map, shard, shards)) return DamageFault("a snapshot", rank);
    }
  }
  return Check(held.own, rank);
}

void Saver::Serve() {
  pthread_setname_np(pthread_self(), "saver");
  const sched_param ordinary{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &ordinary);  // Waking must not halt training.
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return must_check_ || must_save_ || stopping_; });
    if (stopping_) return;
    const PeerChannel channel = channel_;
    const Range writers = writers_;
    const std::optional<Held> snapshot = held_;
    const bool checks = std::exchange(must_check_, false) && snapshot;
    const bool saves = std::exchange(must_save_, false);
    busy_ = true;
    lock.unlock();
    absl::Status status =
        checks ? CheckOwnCopies(*snapshot, channel.rendezvous->rank()) : absl::OkStatus();
    if (status.ok() && saves) status = SaveWithPeers(channel, writers, snapshot);
    lock.lock();
    busy_ = false;
    if (status.ok() && saves && snapshot && snapshot->is_unsaved) {
      memory_.MarkSaved();
      if (held_) held_->is_unsaved = false;
    }
    if (channel.rendezvous == channel_.rendezvous) status_.Update(status);
    changed_.notify_all();
  }
}

absl::Status Saver::SaveWithPeers(const PeerChannel& channel, Range writers,
                                  const std::optional<Held>& held) {
  Rendezvous& rendezvous = *channel.rendezvous;
  const int rank = rendezvous.rank();
  std::optional<StateVersion> version;
  if (held && held->is_unsaved) version = {held->label.order.position, held->label.whole.hash};
  LS_TRY_ASSIGN(const StateVersions versions,
                CompareVersions(rendezvous, "snapshot", version, kWriteTimeout));
  if (!versions.leader) return absl::OkStatus();
  std::optional<ShardService> shards;
  if (layout_.is_sharded()) {
    LS_TRY(OpenShardService(channel, versions.Lags(rank) ? nullptr : &held->label, shards));
    const std::lock_guard lock(mutex_);
    owes_checkpoint_ |= !shards;
    if (!shards) return absl::OkStatus();
  }
  int writer = static_cast<int>(writers.begin);
  while (writer < rendezvous.size() && versions.Lags(writer)) ++writer;
  if (writer == rank && writer < writers.end) {
    const auto check = [&] {
      LS_TRY(Check(held->label.whole, rank));
      return shards ? shards->Check() : absl::OkStatus();
    };
    LS_TRY(write_({held->label.order, shards ? shards->arena() : SourceOfArena(memory_.arena()),
                   held->pause, check, shards ? &*shards : nullptr}));
  }
  if (shards) LS_TRY(shards->ServeUntilAllAreDone());
  return rendezvous.Exchange("snapshot written", "", kWriteTimeout).status();
}

absl::Status Saver::OpenShardService(const PeerChannel& channel, const SnapshotLabel* unsaved,
                                     std::optional<ShardService>& service) {
  struct Message {
    ShardOffer offer;
    uint64_t memory;
  };
  const ShardChecksums own = unsaved != nullptr ? unsaved->shards : ShardChecksums();
  LS_TRY_ASSIGN(const std::vector<Message> messages,
                ExchangeValues(*channel.rendezvous, "shards to save",
                               Message{{.claims = {own.claim}}, memory_.id()}, kWriteTimeout));
  std::vector<ShardOffer> offers;
  std::vector<uint64_t> memories;
  for (const Message& message : messages) {
    offers.push_back(message.offer);
    memories.push_back(message.memory);
  }
  if (const std::optional<ShardSource> source = ChooseSource(offers)) {
    service.emplace(memory_, own, ShardMap(layout_, static_cast<int>(source->owners.size())),
                    source->owners, std::move(memories), channel.peers.get(), write_shard_);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
