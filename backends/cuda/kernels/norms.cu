// Compiles the norms' bodies for the GPU. The tests compile this same file for the CPU.

#include "backends/cuda/kernels/batch_norm.h"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/row_norm.h"

namespace lockstep::cuda {

// batch_norm.h
STRIPS(MomentParts);
STRIPS(FinishMoments);
STRIPS(NormalizeChannels);
STRIPS(AffineGradientParts<Stored>);
STRIPS(AffineGradientParts<Elementwise>);
STRIPS(BatchNormGradient);
EACH(SumStatistics);
EACH(MomentsOfSums);
EACH(WidenGradientSums);
EACH(AverageGradientSums);
EACH(UpdateStatistics);

// row_norm.h
PACK_TEAMS(RowNorm<true>);
PACK_TEAMS(RowNorm<false>);
PACK_TEAMS(RowNormGradient<true>);
PACK_TEAMS(RowNormGradient<false>);
STRIPS(RmsWeightGradient);

}  // namespace lockstep::cuda
