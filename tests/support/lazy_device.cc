#include "tests/support/lazy_device.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

// One stream's work. All of a device's queues share one lock.
struct Queue {
  void RunUpTo(int64_t position) {
    const std::lock_guard lock(*mutex);
    for (; done < position; ++done) {
      pending.front()();
      pending.pop_front();
    }
  }

  int64_t Push(std::function<void()> work) {
    const std::lock_guard lock(*mutex);
    pending.push_back(std::move(work));
    return done + std::ssize(pending);
  }

  std::recursive_mutex* mutex;
  std::deque<std::function<void()>> pending;
  int64_t done = 0;
};

struct LazyEvent : Event {
  absl::Status Synchronize() override {
    if (queue) queue->RunUpTo(position);
    return absl::OkStatus();
  }

  std::shared_ptr<Queue> queue;
  int64_t position = 0;
};

class LazyStream : public Stream {
 public:
  LazyStream(std::recursive_mutex& mutex, LazyOptions options)
      : queue_(std::make_shared<Queue>(Queue{&mutex})), options_(options) {}

  absl::Status Push(std::function<void()> work) {
    last_ = queue_->Push(std::move(work));
    return absl::OkStatus();
  }

  absl::Status Copy(void* target, const void* source, size_t bytes) override {
    return Push(
        [=] { std::copy_n(static_cast<const char*>(source), bytes, static_cast<char*>(target)); });
  }
  absl::Status Zero(void* target, size_t bytes) override {
    return Push([=] { std::fill_n(static_cast<char*>(target), bytes, 0); });
  }
  absl::Status Record(Event& event) override {
    static_cast<LazyEvent&>(event).queue = queue_;
    static_cast<LazyEvent&>(event).position = last_;
    return absl::OkStatus();
  }
  absl::Status Wait(Event& event) override {
    if (options_.ignores_waits) return absl::OkStatus();
    return Push([now = static_cast<LazyEvent&>(event)]() mutable { Must(now.Synchronize()); });
  }
  absl::Status Synchronize() override {
    queue_->RunUpTo(last_);
    return absl::OkStatus();
  }

 private:
  std::shared_ptr<Queue> queue_;
  LazyOptions options_;
  int64_t last_ = 0;
};

class LazyDevice : public Device {
 public:
  explicit LazyDevice(LazyOptions options) : options_(options) {}

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    LS_TRY_ASSIGN(Buffer buffer, AllocatePages(bytes));
    std::fill_n(buffer.data(), bytes, '\xff');
    return buffer;
  }
  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override { return Allocate(bytes); }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    return std::make_unique<LazyStream>(mutex_, options_);
  }
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    return std::make_unique<LazyEvent>();
  }

 private:
  DeviceInfo info_ = {.kind = "lazy", .name = "lazy"};
  LazyOptions options_;
  std::recursive_mutex mutex_;
};

class LazyKernel : public Kernel {
 public:
  explicit LazyKernel(std::unique_ptr<Kernel> inner) : inner_(std::move(inner)) {}

  size_t scratch_bytes() const override { return inner_->scratch_bytes(); }

  absl::Status Run(const KernelArgs& args) override {
    return static_cast<LazyStream&>(args.stream)
        .Push([inner = inner_, stream = &args.stream, scratch = args.scratch,
               inputs = std::vector(args.inputs.begin(), args.inputs.end()),
               outputs = std::vector(args.outputs.begin(), args.outputs.end())] {
          Must(inner->Run({*stream, inputs, outputs, scratch}));
        });
  }

 private:
  std::shared_ptr<Kernel> inner_;
};

}  // namespace

std::unique_ptr<Device> OpenLazyDevice(LazyOptions options) {
  return std::make_unique<LazyDevice>(options);
}

void RegisterLazyKernels(Registry& registry) {
  for (const std::string& op : registry.Names<OpDef>()) {
    const KernelDef* cpu = Must(registry.Find<KernelDef>(KernelName(op, "cpu")));
    registry.Add(KernelName(op, "lazy"),
                 KernelDef{[cpu](const KernelSetup& setup) -> KernelOrError {
                   LS_TRY_ASSIGN(auto inner, cpu->prepare(setup));
                   return std::make_unique<LazyKernel>(std::move(inner));
                 }});
  }
}

}  // namespace lockstep::test
