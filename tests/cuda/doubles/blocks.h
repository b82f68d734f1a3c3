// Runs a CUDA grid on the CPU. A process runs one block at a time, so a kernel's built-in variables
// can be globals and its shared memory static.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_BLOCKS_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_BLOCKS_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

namespace lockstep::doubles {

struct Place {
  uint3 thread, block;
  dim3 block_size, grid_size;
};

// The indices of the GPU thread that is running.
extern Place place;

// Queues one call of `thread` for each thread of the grid, in an order that is not ascending.
cudaError_t LaunchGrid(dim3 grid_size, dim3 block_size, cudaStream_t stream,
                       std::function<void()> thread);

// Implements __syncthreads. It is a breach if the threads of a block do not all call it equally
// often.
void Barrier();
// Implements __syncwarp, for all lanes of a warp. No other warp runs until this one ends or calls
// Barrier, so a warp may exchange values through static memory.
void WarpBarrier();

unsigned Lane();
// Returns the word that the lane `from` gave.
uint32_t Shuffle(unsigned mask, uint32_t word, unsigned from);

}  // namespace lockstep::doubles

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_BLOCKS_H_
