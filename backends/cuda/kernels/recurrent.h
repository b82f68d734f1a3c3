#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_RECURRENT_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_RECURRENT_H_

#include "backends/cuda/kernels/math.h"
#include "ops/recurrent_cell.h"

namespace lockstep::cuda {

#include "ops/recurrent_math.inc"

// A thread takes one hidden unit of one sample.
struct StepUnits {
  struct OneUnit {
    __device__ float Load(ConstFloatPtr run) const { return run.Get(at); }
    __device__ void Store(float value, FloatPtr run) const { cuda::Store(run, at, value); }

    int64_t at;
  };

  __device__ void operator()(int64_t i) const {
    StepCell(step, i / step.units, OneUnit{i % step.units});
  }

  CellStep step;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_RECURRENT_H_
