// Each thread of a block has its own fiber. The lanes of a warp take turns from one of the warp's
// barriers to the next, and the warps from one of the block's to the next. If a warp's first lane
// meets no barrier then none may, and the rest run as a plain loop.

#include "tests/cuda/doubles/blocks.h"

#include <algorithm>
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
constexpr uint64_t kLanes = 32;
constexpr int kSavedRegisters = 6;
// The size is not a power of two, or the tops of all stacks would share cache sets.
constexpr size_t kStackWords = 8192 + 40;
constexpr const char* kUneven = "the threads of a block do not reach the same barriers";

uint64_t Volume(dim3 size) { return uint64_t{size.x} * size.y * size.z; }

// Visits odd numbers downwards and then even ones upwards, so code that relies on an order fails.
uint64_t Shuffled(uint64_t turn, uint64_t count) {
  const uint64_t odd = count / 2;
  return turn < odd ? 2 * (odd - turn) - 1 : 2 * (turn - odd);
}

uint3 IndexOf(uint64_t i, dim3 size) {
  return {static_cast<unsigned>(i % size.x), static_cast<unsigned>(i / size.x % size.y),
          static_cast<unsigned>(i / size.x / size.y)};
}

enum class Stop { kWarpBarrier, kBlockBarrier, kEnd };

struct Turn {
  uint3 index;
  uint64_t number;  // In the block.
  uint64_t warp_begin, warp_end;
  unsigned shuffles;
};

// Fibers never end: between blocks, each rests in FiberMain.
struct Fibers {
  std::mutex mutex;  // Held while a grid runs.
  const std::function<void()>* thread = nullptr;
  std::array<Turn, kMaxThreads> turns{};  // `saved` and `stacks` are indexed by turn too.
  std::array<void*, kMaxThreads> saved{};
  alignas(16) std::array<std::array<uintptr_t, kStackWords>, kMaxThreads> stacks{};
  // A shuffle writes the half that no lane can still be reading.
  std::array<std::array<uint32_t, kLanes>, 2> shuffled{};
  void* host = nullptr;
  uint64_t count = 0, turn = 0, barriers = 0;
  Stop warp_stop = Stop::kEnd, block_stop = Stop::kEnd;
  bool in_plain_loop = false;
};
constinit Fibers fibers;

// Checks that the running thread stops where the others did, and returns whose turn is next.
uint64_t NextTurn(Stop stop) {
  const Turn& own = fibers.turns[fibers.turn];
  if (fibers.turn == own.warp_begin) fibers.warp_stop = stop;
  if (stop != fibers.warp_stop) Breach(kUneven);
  if (fibers.turn + 1 < own.warp_end) return fibers.turn + 1;
  if (stop == Stop::kWarpBarrier) return own.warp_begin;
  if (own.warp_begin == 0) fibers.block_stop = stop;
  if (stop != fibers.block_stop) Breach(kUneven);
  return own.warp_end < fibers.count ? own.warp_end : 0;
}

// EndTurn and FiberMain are not instrumented. Their frames outlive the host thread, and so also the
// fake stack on which ASan would put them.
[[gnu::no_sanitize_address]] void EndTurn(uint64_t fiber, Stop stop) {
  const uint64_t next = fibers.turn = NextTurn(stop);
  place.thread = fibers.turns[next].index;
  SwitchFiber(&fibers.saved[fiber],
              stop == Stop::kEnd && next == 0 ? &fibers.host : &fibers.saved[next]);
}

[[gnu::no_sanitize_address]] void FiberMain() {
  const uint64_t own = fibers.turn;
  while (true) {
    const std::function<void()>& thread = *fibers.thread;
    const uint64_t barriers = fibers.barriers;
    fibers.turns[own].shuffles = 0;
    thread();
    if (fibers.barriers == barriers && own == fibers.turns[own].warp_begin) {
      fibers.warp_stop = Stop::kEnd;
      fibers.in_plain_loop = true;
      while (fibers.turn + 1 < fibers.turns[own].warp_end) {
        place.thread = fibers.turns[++fibers.turn].index;
        thread();
      }
      fibers.in_plain_loop = false;
    }
    EndTurn(own, Stop::kEnd);
  }
}

void Wait(Stop stop) {
  if (fibers.in_plain_loop) Breach(kUneven);
  ++fibers.barriers;
  EndTurn(fibers.turn, stop);
}

void OrderTurns(dim3 block_size) {
  const uint64_t threads = Volume(block_size);
  const uint64_t warps = (threads + kLanes - 1) / kLanes;
  fibers.count = 0;
  for (uint64_t warp = 0; warp < warps; ++warp) {
    const uint64_t first = Shuffled(warp, warps) * kLanes;
    const uint64_t lanes = std::min(kLanes, threads - first);
    const uint64_t begin = fibers.count;
    for (uint64_t lane = 0; lane < lanes; ++lane) {
      const uint64_t number = first + Shuffled(lane, lanes);
      fibers.turns[fibers.count++] = {IndexOf(number, block_size), number, begin, begin + lanes};
    }
  }
}

void RunGrid(dim3 grid_size, dim3 block_size, const std::function<void()>& thread) {
  const std::lock_guard lock(fibers.mutex);
  place.grid_size = grid_size;
  place.block_size = block_size;
  fibers.thread = &thread;
  OrderTurns(block_size);
  for (uint64_t turn = 0; turn < fibers.count; ++turn) {
    if (fibers.saved[turn] != nullptr) continue;
    // SwitchFiber returns into FiberMain, with the stack aligned as after a call.
    uintptr_t* entry = &fibers.stacks[turn][kStackWords - 2];
    *entry = reinterpret_cast<uintptr_t>(&FiberMain);
    fibers.saved[turn] = entry - kSavedRegisters;
  }
  for (uint64_t turn = 0; turn < Volume(grid_size); ++turn) {
    place.block = IndexOf(Shuffled(turn, Volume(grid_size)), grid_size);
    place.thread = fibers.turns[0].index;
    SwitchFiber(&fibers.host, &fibers.saved[0]);
  }
}

bool Fits(dim3 size, dim3 most) {
  return size.x <= most.x && size.y <= most.y && size.z <= most.z && Volume(size) > 0;
}

}  // namespace

void Barrier() { Wait(Stop::kBlockBarrier); }

void WarpBarrier() { Wait(Stop::kWarpBarrier); }

unsigned Lane() { return fibers.turns[fibers.turn].number % kLanes; }

uint32_t Shuffle(unsigned mask, uint32_t word, unsigned from) {
  Turn& own = fibers.turns[fibers.turn];
  if (mask != UINT32_MAX || own.warp_end - own.warp_begin != kLanes)
    Breach("the double shuffles only among whole warps");
  std::array<uint32_t, kLanes>& words = fibers.shuffled[own.shuffles++ % 2];
  words[Lane()] = word;
  WarpBarrier();
  return words[from % kLanes];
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
