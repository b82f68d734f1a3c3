#include "core/train/saver.h"

#include <pthread.h>

#include <chrono>
#include <cstring>

#include "core/base/hash.h"

namespace lockstep {
namespace {

// How long ranks wait for a live peer's disk.
constexpr absl::Duration kWriteTimeout = absl::Hours(1);

}  // namespace

absl::StatusOr<std::unique_ptr<Saver>> Saver::Create(Device& device, size_t bytes, Write write) {
  LS_TRY_ASSIGN(Buffer memory, device.AllocatePinned(bytes));
  std::memset(memory.data(), 0, bytes);  // Or the first save would wait for the pages.
  std::unique_ptr<Saver> saver(new Saver(std::move(memory), std::move(write)));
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

void Saver::Attach(std::shared_ptr<Rendezvous> channel) {
  const std::lock_guard lock(mutex_);
  channel_ = std::move(channel);
  status_ = absl::OkStatus();
  asked_ = true;
  changed_.notify_all();
}

absl::Status Saver::Save(Replica& replica, const SaveOrder& order) {
  const auto start = std::chrono::steady_clock::now();
  LS_TRY(Wait());
  LS_TRY(Download(replica.stream(), memory_.data(), replica.variables().region()));
  unsaved_ = {order,
              {memory_.data(), memory_.size()},
              absl::FromChrono(std::chrono::steady_clock::now() - start)};
  const std::lock_guard lock(mutex_);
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

void Saver::Serve() {
  pthread_setname_np(pthread_self(), "saver");
  const sched_param ordinary{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &ordinary);  // Waking must not halt training.
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return asked_ || stopping_; });
    if (stopping_) return;
    const std::shared_ptr<Rendezvous> channel = channel_;
    asked_ = false;
    busy_ = true;
    lock.unlock();
    const absl::Status status = SaveWithPeers(*channel);
    lock.lock();
    busy_ = false;
    if (channel == channel_) status_ = status;
    changed_.notify_all();
  }
}

absl::Status Saver::SaveWithPeers(Rendezvous& channel) {
  std::optional<Offer> own;
  if (unsaved_) own = {unsaved_->order.position, HashBytes({memory_.data(), memory_.size()})};
  LS_TRY_ASSIGN(const Offers offers, CompareOffers(channel, "snapshot", own, kWriteTimeout));
  if (!offers.leader) return absl::OkStatus();
  if (*offers.leader == channel.rank()) LS_TRY(write_(*unsaved_));
  LS_TRY(channel.Exchange("snapshot written", "", kWriteTimeout).status());
  unsaved_.reset();
  return absl::OkStatus();
}

}  // namespace lockstep
