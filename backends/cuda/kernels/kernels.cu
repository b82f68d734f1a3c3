// Compiles the bodies for the GPU. The tests compile this same file for the CPU.

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/cudnn_inputs.h"
#include "backends/cuda/kernels/elementwise.h"
#include "backends/cuda/kernels/embedding.h"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/kernels/levels.h"
#include "backends/cuda/kernels/losses.h"
#include "backends/cuda/kernels/normalization.h"
#include "backends/cuda/kernels/optimizers.h"
#include "backends/cuda/kernels/positions.h"
#include "backends/cuda/kernels/rms_norm.h"
#include "backends/cuda/kernels/sums.h"
#include "backends/cuda/kernels/windows.h"

namespace lockstep::cuda {

// attention.h
EACH(AttendToKeys<float>);
EACH(MeanWeightGradients<float>);
EACH(QueryGradient<float>);
EACH(KeyValueGradient<float, true>);
EACH(KeyValueGradient<float, false>);
EACH(AttendToKeys<BFloat16>);
EACH(MeanWeightGradients<BFloat16>);
EACH(QueryGradient<BFloat16>);
EACH(KeyValueGradient<BFloat16, true>);
EACH(KeyValueGradient<BFloat16, false>);

// cudnn_inputs.h
EACH(SeedDropout);
EACH(FindSegmentEnds);

// elementwise.h
EACH(Elementwise);
EACH(AddDoubles);
EACH(Dropout);

// embedding.h
EACH(LookUp);
TEAMS(LinkEqualIds);
EACH(SumChains);

// layout.h
EACH(Cast);
EACH(Transpose);
EACH(CopyColumns);
EACH(Epilogue);

// levels.h
EACH(LookUpLevels<1>);
EACH(LookUpLevels<4>);

// losses.h
TEAMS(CrossEntropyRows);
TEAMS(PointwiseLoss);
TEAMS(SumTotals);
TEAMS(ChooseClasses);
TEAMS(TallyClasses);
TEAMS(TallyColumns);

// normalization.h
EACH(Normalize);
TEAMS(RowStatistics);
EACH(SumColumnParts<SquaredDeviation>);
EACH(SumColumnParts<ScaleGradient>);
TEAMS(LayerNormGradient);
EACH(BatchNormGradient);
EACH(ToInverseDeviation);
EACH(ToVariance);
EACH(SumStatistics);
EACH(MomentsOfSums);
EACH(WidenGradientSums);
EACH(AverageGradientSums);
EACH(UpdateStatistics);

// optimizers.h
EACH(FindCoefficients<SgdSettings, SgdCoefficients>);
EACH(FindCoefficients<AdamSettings, AdamCoefficients>);
TEAMS(UpdateParts<SgdStep>);
TEAMS(UpdateParts<AdamStep>);
TEAMS(SumParts<UpdateChecksums>);

// positions.h
EACH(AddPositions);
EACH(SumPositions);
EACH(FindRotations);
EACH(Rotate);

// rms_norm.h
TEAMS(RmsNorm);
TEAMS(RmsNormGradient);
EACH(SumColumnParts<RmsWeightGradient>);

// sums.h
EACH(SumColumnParts<Element>);
TEAMS(FinishColumns);
TEAMS(ProjectParts<float>);
TEAMS(ProjectParts<double>);
TEAMS(SumParts<Pair>);
TEAMS(ChecksumParts);
TEAMS(SumParts<uint64_t>);

// windows.h
EACH(MaxPool);
EACH(MaxPoolGradient);
EACH(AveragePool);
EACH(AveragePoolGradient);
EACH(Convolve);
EACH(ConvolveInputGradient);
TEAMS(ConvolveFilterGradient);

}  // namespace lockstep::cuda
