#include "launcher/worker/activity.h"

#include <unistd.h>

#include <array>

namespace lockstep {
namespace {

class WatchedCommunicator : public Communicator {
 public:
  WatchedCommunicator(std::unique_ptr<Communicator> inner,
                      std::shared_ptr<std::atomic<bool>> inside)
      : inner_(std::move(inner)), inside_(std::move(inside)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  void Abort(const absl::Status& reason) override { inner_->Abort(reason); }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return Enter()->Allocate(bytes); }
  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    return Enter()->AllReduce(data, count, dtype);
  }
  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    return Enter()->Broadcast(data, bytes, root);
  }
  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    return Enter()->AllGather(source, target, bytes);
  }
  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    return Enter()->AllToAll(source, send_bytes, target, receive_bytes);
  }

 private:
  struct Leave {
    std::atomic<bool>* inside;
    void operator()(Communicator*) const { inside->store(false, std::memory_order_relaxed); }
  };

  // The mark lasts until the end of the caller's expression.
  std::unique_ptr<Communicator, Leave> Enter() {
    inside_->store(true, std::memory_order_relaxed);
    return {inner_.get(), {inside_.get()}};
  }

  std::unique_ptr<Communicator> inner_;
  std::shared_ptr<std::atomic<bool>> inside_;
};

}  // namespace

absl::StatusOr<Activity> Activity::In(const Fd& file) {
  if (ftruncate(file.get(), sizeof(Board)) != 0) return SystemError("cannot size shared memory");
  Activity activity;
  LS_TRY_ASSIGN(activity.memory_, Mapping::Create(file, Mapping::Access::kReadWrite));
  return activity;
}

std::unique_ptr<Communicator> Activity::Watch(std::unique_ptr<Communicator> inner) const {
  return std::make_unique<WatchedCommunicator>(
      std::move(inner), std::shared_ptr<std::atomic<bool>>(memory_, &board().in_collective));
}

Strings Activity::Describe() const {
  constexpr std::array kNames = {"start", "recovery", "step", "evaluation", "save"};
  const Phase phase = board().phase;
  Strings words = {kNames.at(static_cast<size_t>(phase))};
  if (board().in_collective) words.emplace_back("collective");
  if (board().writing && phase != Phase::kSave) words.emplace_back("save");
  return words;
}

}  // namespace lockstep
