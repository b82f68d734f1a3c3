#ifndef LOCKSTEP_OPS_RECURRENT_H_
#define LOCKSTEP_OPS_RECURRENT_H_

#include "core/graph/kernel.h"
#include "ops/recurrent_cell.h"

namespace lockstep {

// Reads the attribute `cell`.
absl::StatusOr<Cell> CellOf(const Attrs& attrs);

// Returns a kernel without operands or scratch memory, which does what `step` says at each run. The
// cell and the sizes are already set, and `step` outlives the kernel.
using PrepareCell = KernelOrError (*)(const KernelSetup&, const CellStep* step);

// Adds the kernels of `recurrent` and `recurrent_grad`. They use the device's `cast`, `matmul` and
// `matmul+add`, which must repeat their bits.
void AddRecurrentKernels(Registry& registry, std::string_view device_kind, PrepareCell prepare);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_RECURRENT_H_
