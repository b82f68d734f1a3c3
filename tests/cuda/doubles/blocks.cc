// The threads of a block take turns, each on its own fiber, from one barrier to the next. If the
// first meets no barrier then none may, and the rest run as a plain loop.

#include "tests/cuda/doubles/blocks.h"

#include <array>
#include <cstdint>
#include <mutex>
#include <utility>

#include "tests/cuda/doubles/runtime.h"

#ifndef __x86_64__
#error "SwitchFiber is written for x86-64."
#endif

// Saves the stack pointer in *from and resumes *to. Unlike swapcontext, it makes no system call.
extern "C" void SwitchFiber(void** from, void** to);
asm(R"(
  .pushsection .text
  .globl SwitchFiber
  .hidden SwitchFiber
  .type SwitchFiber, @function
SwitchFiber:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  ret
  .popsection
)");

namespace lockstep::doubles {

Place place;

namespace {

constexpr uint64_t kMaxThreads = 1024;
constexpr int kSavedRegisters = 6;
// The size is not a power of two, or the tops of all stacks would share cache sets.
constexpr size_t kStackWords = 8192 + 40;
constexpr const char* kUneven = "the threads of a block do not reach the same number of barriers";

uint64_t Volume(dim3 size) { return uint64_t{size.x} * size.y * size.z; }

// Visits odd indices downwards and then even ones upwards, so code that relies on an order fails.
uint3 IndexAt(uint64_t turn, dim3 size) {
  const uint64_t odd = Volume(size) / 2;
  const uint64_t i = turn < odd ? 2 * (odd - turn) - 1 : 2 * (turn - odd);
  return {static_cast<unsigned>(i % size.x), static_cast<unsigned>(i / size.x % size.y),
          static_cast<unsigned>(i / size.x / size.y)};
}

// Fibers never end: between blocks, each rests in FiberMain.
struct Fibers {
  std::mutex mutex;  // Held while a grid runs.
  const std::function<void()>* thread = nullptr;
  std::array<uint3, kMaxThreads> indices{};  // `indices`, `saved` and `stacks` are indexed by turn.
  std::array<void*, kMaxThreads> saved{};
  alignas(16) std::array<std::array<uintptr_t, kStackWords>, kMaxThreads> stacks{};
  void* host = nullptr;
  uint64_t count = 0, turn = 0;
  bool met_barrier = false, in_plain_loop = false, first_has_ended = false;
};
constinit Fibers fibers;

// EndTurn and FiberMain are not instrumented. Their frames outlive the host thread, and so also the
// fake stack on which ASan would put them.
[[gnu::no_sanitize_address]] void EndTurn(bool has_ended) {
  const uint64_t own = fibers.turn;
  if (own == 0) fibers.first_has_ended = has_ended;
  if (has_ended != fibers.first_has_ended) Breach(kUneven);
  const uint64_t next = fibers.turn = own + 1 < fibers.count ? own + 1 : 0;
  place.thread = fibers.indices[next];
  SwitchFiber(&fibers.saved[own], has_ended && next == 0 ? &fibers.host : &fibers.saved[next]);
}

[[gnu::no_sanitize_address]] void FiberMain() {
  while (true) {
    const std::function<void()>& thread = *fibers.thread;
    thread();
    if (fibers.met_barrier) {
      EndTurn(true);
      continue;
    }
    fibers.in_plain_loop = true;
    for (uint64_t turn = 1; turn < fibers.count; ++turn) {
      place.thread = fibers.indices[turn];
      thread();
    }
    SwitchFiber(&fibers.saved[0], &fibers.host);
  }
}

void RunGrid(dim3 grid_size, dim3 block_size, const std::function<void()>& thread) {
  const std::lock_guard lock(fibers.mutex);
  place.grid_size = grid_size;
  place.block_size = block_size;
  fibers.thread = &thread;
  fibers.count = Volume(block_size);
  for (uint64_t turn = 0; turn < fibers.count; ++turn) {
    fibers.indices[turn] = IndexAt(turn, block_size);
    if (fibers.saved[turn] != nullptr) continue;
    // SwitchFiber returns into FiberMain, with the stack aligned as after a call.
    uintptr_t* entry = &fibers.stacks[turn][kStackWords - 2];
    *entry = reinterpret_cast<uintptr_t>(&FiberMain);
    fibers.saved[turn] = entry - kSavedRegisters;
  }
  for (uint64_t turn = 0; turn < Volume(grid_size); ++turn) {
    place.block = IndexAt(turn, grid_size);
    place.thread = fibers.indices[0];
    fibers.met_barrier = fibers.in_plain_loop = false;
    SwitchFiber(&fibers.host, &fibers.saved[0]);
  }
}

bool Fits(dim3 size, dim3 most) {
  return size.x <= most.x && size.y <= most.y && size.z <= most.z && Volume(size) > 0;
}

}  // namespace

void Barrier() {
  if (fibers.in_plain_loop) Breach(kUneven);
  fibers.met_barrier = true;
  EndTurn(false);
}

cudaError_t LaunchGrid(dim3 grid_size, dim3 block_size, cudaStream_t stream,
                       std::function<void()> thread) {
  return Call([&] {
    if (!Fits(grid_size, {INT32_MAX, 65535, 65535}) || !Fits(block_size, {1024, 1024, 64}) ||
        Volume(block_size) > kMaxThreads) {
      Breach("the dimensions of a launch are beyond CUDA's limits");
    }
    Enqueue(stream, [=, thread = std::move(thread)] {
      RunGrid(grid_size, block_size, thread);
      return true;
    });
  });
}

}  // namespace lockstep::doubles
