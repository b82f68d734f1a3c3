// A TileProduct on AVX512-BF16. Unlike oneDNN's, it costs next to nothing to call, takes an addend,
// and prefetches while it multiplies. It adds in oneDNN's order.

#ifndef LOCKSTEP_BACKENDS_CPU_TILE_DOTS_H_
#define LOCKSTEP_BACKENDS_CPU_TILE_DOTS_H_

#include "backends/cpu/tile_product.h"

namespace lockstep::cpu {

void MultiplyByDots(const TileShape& shape, const BFloat16* a, const BFloat16* packed_b, FloatPtr c,
                    TileExtras extras);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_TILE_DOTS_H_
