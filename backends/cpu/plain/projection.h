#ifndef LOCKSTEP_BACKENDS_CPU_PLAIN_PROJECTION_H_
#define LOCKSTEP_BACKENDS_CPU_PLAIN_PROJECTION_H_

#include <cstdint>

namespace lockstep::cpu {

// A row of the projection op's output, which ops/sums.cc describes.
struct Projection {
  double signed_sum;
  double size;
};

Projection Project(const float* x, int64_t count, bool uses_signs, bool squares);
Projection Project(const double* x, int64_t count, bool uses_signs, bool squares);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_PLAIN_PROJECTION_H_
