#include "core/state/saver.h"

#include <pthread.h>

#include <chrono>
#include <cstring>

#include "core/base/hash.h"

namespace lockstep {
namespace {

// How long ranks wait for a live peer's disk.
constexpr absl::Duration kWriteTimeout = absl::Hours(1);

}  // namespace

absl::StatusOr<std::unique_ptr<Saver>> Saver::Create(const StateLayout& layout, int copies,
                                                     Device& device, Write write) {
  std::unique_ptr<Saver> saver(new Saver(layout, std::move(write)));
  for (Slot& slot : std::span(saver->slots_).first(copies)) {
    LS_TRY_ASSIGN(slot.memory, device.AllocatePinned(layout.bytes()));
    // Touches the pages now, so that the first save does not wait for them.
    std::memset(slot.memory.data(), 0, slot.memory.size());
  }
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

void Saver::Attach(std::shared_ptr<Rendezvous> channel, Range writers) {
  const std::lock_guard lock(mutex_);
  channel_ = std::move(channel);
  writers_ = writers;
  status_ = absl::OkStatus();
  asked_ = true;
  changed_.notify_all();
}

absl::Status Saver::Fill(Slot& slot, Replica& replica, const SaveOrder& order) {
  LS_TRY(replica.Verify());
  if (agreed_ == &slot) agreed_ = nullptr;
  slot.snapshot = {order, {slot.memory.data(), slot.memory.size()}};
  slot.checksums = replica.checksum().expected();
  return Download(replica.stream(), slot.memory.data(), replica.variables().region());
}

bool Saver::IsIntact(const Slot& slot) const {
  return ChecksumState(layout_, slot.snapshot.arena) == slot.checksums;
}

absl::Status Saver::Save(Replica& replica, const SaveOrder& order) {
  const auto start = std::chrono::steady_clock::now();
  LS_TRY(Wait());
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[agreed_ == slots_.data() && slots_[1].memory.size() > 0 ? 1 : 0];
  LS_TRY(Fill(slot, replica, order));
  slot.snapshot.pause = absl::FromChrono(std::chrono::steady_clock::now() - start);
  unsaved_ = &slot;
  asked_ = true;
  changed_.notify_all();
  return absl::OkStatus();
}

absl::Status Saver::Wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !asked_ && !busy_; });
  return status_;
}

absl::Status Saver::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

bool Saver::is_busy() const {
  const std::lock_guard lock(mutex_);
  return asked_ || busy_;
}

bool Saver::holds_unsaved_best() const {
  const std::lock_guard lock(mutex_);
  return unsaved_ != nullptr && unsaved_->snapshot.order.best;
}

std::optional<int64_t> Saver::agreed_step() const {
  const std::lock_guard lock(mutex_);
  return agreed_ != nullptr ? std::optional(agreed_->snapshot.order.position.steps) : std::nullopt;
}

absl::Status Saver::KeepFirstCopy(Replica& replica) {
  const std::lock_guard lock(mutex_);
  if (agreed_ != nullptr || unsaved_ != nullptr || !replica.position().audited)
    return absl::OkStatus();
  LS_TRY(Fill(slots_[0], replica, {replica.position()}));
  agreed_ = slots_.data();
  return absl::OkStatus();
}

absl::Status Saver::RollBack(Replica& replica) {
  Wait().IgnoreError();
  const std::lock_guard lock(mutex_);
  if (agreed_ != nullptr && !IsIntact(*agreed_)) agreed_ = nullptr;
  if (unsaved_ != agreed_) unsaved_ = nullptr;
  if (agreed_ == nullptr) {
    replica.Forget();
    return absl::OkStatus();
  }
  return replica.Restore(agreed_->snapshot.order.position, agreed_->snapshot.arena);
}

void Saver::Serve() {
  pthread_setname_np(pthread_self(), "saver");
  const sched_param ordinary{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &ordinary);  // Waking must not halt training.
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return asked_ || stopping_; });
    if (stopping_) return;
    const std::shared_ptr<Rendezvous> channel = channel_;
    const Range writers = writers_;
    Slot* const own = unsaved_;
    asked_ = false;
    busy_ = true;
    lock.unlock();
    const absl::Status status = SaveWithPeers(*channel, writers, own);
    lock.lock();
    busy_ = false;
    if (status.ok()) unsaved_ = nullptr;
    if (channel == channel_) status_ = status;
    changed_.notify_all();
  }
}

absl::Status Saver::SaveWithPeers(Rendezvous& channel, Range writers, Slot* own) {
  std::optional<StateVersion> version;
  if (own != nullptr) {
    version = {own->snapshot.order.position, HashBytes({own->memory.data(), own->memory.size()})};
    if (!IsIntact(*own)) return DamageFault("a snapshot", channel.rank());
  }
  LS_TRY_ASSIGN(const StateVersions versions,
                CompareVersions(channel, "snapshot", version, kWriteTimeout));
  if (!versions.leader) return absl::OkStatus();
  if (!versions.Lags(channel.rank()) && own->snapshot.order.position.audited) {
    const std::lock_guard lock(mutex_);
    agreed_ = own;
  }
  int writer = static_cast<int>(writers.begin);
  while (writer < channel.size() && versions.Lags(writer)) ++writer;
  if (own != nullptr && writer == channel.rank() && writer < writers.end)
    LS_TRY(write_(own->snapshot));
  return channel.Exchange("snapshot written", "", kWriteTimeout).status();
}

}  // namespace lockstep
