// Shared by the CPU kernels. The files of ops/ document their operands.

#ifndef LOCKSTEP_BACKENDS_CPU_KERNELS_H_
#define LOCKSTEP_BACKENDS_CPU_KERNELS_H_

#include <functional>

#include "backends/cpu/plain/device.h"
#include "core/base/arithmetic.h"
#include "core/graph/kernel.h"

namespace lockstep::cpu {

void RegisterAttention(Registry& registry);
void RegisterBatchNorm(Registry& registry);
void RegisterCachedAttention(Registry& registry);
void RegisterConvolution(Registry& registry);
void RegisterDropout(Registry& registry);
void RegisterElementwise(Registry& registry);
void RegisterEmbedding(Registry& registry);
void RegisterLayerNorm(Registry& registry);
void RegisterLayout(Registry& registry);
void RegisterLinear(Registry& registry);
void RegisterLosses(Registry& registry);
void RegisterOptimizers(Registry& registry);
void RegisterPooling(Registry& registry);
void RegisterPositions(Registry& registry);
void RegisterRmsNorm(Registry& registry);
void RegisterSums(Registry& registry);

void AddKernel(Registry& registry, std::string_view op,
               std::function<KernelOrError(const KernelSetup&)> prepare,
               KernelTypes dtypes = KernelTypes::kFloat32);

// Independent items that a kernel may spread over threads.
struct Work {
  int64_t items;
  int64_t elements_per_item = 1;  // Small kernels are not worth waking threads for.
  size_t scratch_bytes = 0;
};

// A kernel that calls `body` on disjoint ranges that cover the items, and then `finish` once.
// An item's result must not depend on the range that it came in.
std::unique_ptr<Kernel> ParallelKernel(const KernelSetup& setup, Work work,
                                       std::function<void(const KernelArgs&, Range)> body,
                                       std::function<void(const KernelArgs&)> finish = nullptr);

// Returns how many threads are worth using for the work.
int64_t TeamSize(const KernelSetup& setup, Work work);

// One of the threads that run a TeamKernel.
struct Teammate {
  int64_t index;
  int64_t team;  // The number of threads.
  float* scratch;
};

struct Teamwork {
  int64_t team;
  int64_t scratch_floats;  // The size of each thread's scratch memory.
  std::function<void(const KernelArgs&, Teammate)> body;
  // After `body`, this range of the scratch memory is summed over the team's threads. `finish` gets
  // the scratch memory that holds the sum.
  Range summed;
  std::function<void(const KernelArgs&, float* scratch)> finish;
};

// A kernel whose threads divide the work themselves.
std::unique_ptr<Kernel> TeamKernel(const KernelSetup& setup, Teamwork work);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_KERNELS_H_
