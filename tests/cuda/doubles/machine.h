// The make-believe GPU machine under the doubles of NVIDIA's libraries. The doubles keep the
// vendors' contracts at their strictest: work runs as late as it may, fresh memory is poisoned, and
// the host cannot touch device memory.
//
// Settings, in LOCKSTEP_DOUBLES. GPUs go by their place in the machine, whatever
// CUDA_VISIBLE_DEVICES says, and A>B may be a list such as 0>1,1>0.
//
//   gpus=N                 Default 1. GPU k is on bus 0x1A + k; each byte of its UUID is k + 1.
//   capability=N           The major compute capability. Default 9.
//   memory=N               Bytes on each GPU. Default 1 GiB.
//   free=N                 Those of them that this process can allocate. Default all.
//   driver=N               What cudaDriverGetVersion gives. Default CUDART_VERSION.
//   exposed                The host may touch device memory, and any address counts as such.
//   count_waits            A process that made a stream prints "doubles: N host waits" at exit: the
//                          blocking calls of its main thread that found unfinished work.
//   count_bytes            A process prints "doubles: N bytes at most" at exit, of its device
//                          memory, and "doubles: N bytes to pageable memory", of its copies.
//   error_file=PATH        The process that finds this file at a cudaEventSynchronize on GPU 1
//                          deletes it, and from then on has the error whose number it held.
//   no_registering         cudaHostRegister fails.
//   no_peers               No GPU can access another.
//   bad_copy=A>B           Copies from GPU A into memory opened from GPU B deliver zeros.
//   hang_copy=A>B          Such copies never finish.
//   bad_store=A>B          Such stores from a kernel vanish.
//   nccl_zero=A>B          Data from rank A reaches rank B as zeros, unless NCCL_P2P_DISABLE is on.
//   nccl_zero_always=A>B   The same, even if it is on.
//   nccl_hang_init         Init stays in progress, unless NCCL_P2P_DISABLE is on.
//   nccl_crash             Init raises SIGSEGV on rank 1, unless NCCL_P2P_DISABLE is on.
//   nccl_hang_abort        ncclCommAbort does its work, but never returns. Exit handlers must not
//                          run meanwhile.
//   nccl_slow_destroy=N    ncclCommDestroy takes N seconds, and then prints "doubles: destroyed".
//   nccl_hang_after=N      A communicator's operations after the first N never finish. A group is
//                          one operation. No error shows until a peer aborts or dies.
//   nccl_error_after=N     The same, but rank 1 gets ncclSystemError a few polls later.
//   no_epilogues           cuBLASLt has no algorithm with an epilogue.
//   no_plans               cuDNN has no engine.
//   no_plans_on=A          The same, on GPU A only.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_MACHINE_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_MACHINE_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::doubles {

// Reads a setting from LOCKSTEP_DOUBLES at each call. For "gpus=2;exposed", the values are "2" and
// "".
std::optional<std::string> Setting(std::string_view key);

int64_t NumberSetting(std::string_view key, int64_t otherwise);

// Whether the setting lists "from>to".
bool PathSetting(std::string_view key, int from, int to);

// Stops the process. A breach is a call whose behaviour the vendor leaves undefined.
[[noreturn]] void Breach(std::string_view what);

// Queues work. Only queued work may touch device memory. If it returns false, it is called again
// later, and blocks its stream meanwhile. Using stream 0 is a breach.
void Enqueue(cudaStream_t stream, std::function<bool()> work);

// Returns whether the whole range lies in one allocation on a device.
bool IsDeviceMemory(const void* data, size_t bytes);

// Returns the calling thread's device, by its place in the machine. It is a breach if none is set.
int CurrentGpu();

}  // namespace lockstep::doubles

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_MACHINE_H_
