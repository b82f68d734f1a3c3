// Compiles the bodies for the GPU. The tests compile this same file for the CPU.

#include "backends/cuda/kernels/cached_attention.h"
#include "backends/cuda/kernels/cross_entropy.h"
#include "backends/cuda/kernels/cudnn_inputs.h"
#include "backends/cuda/kernels/dropout.h"
#include "backends/cuda/kernels/elementwise.h"
#include "backends/cuda/kernels/embedding.h"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/kernels/levels.h"
#include "backends/cuda/kernels/losses.h"
#include "backends/cuda/kernels/optimizers.h"
#include "backends/cuda/kernels/positions.h"
#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/kernels/sums.h"
#include "backends/cuda/kernels/windows.h"

namespace lockstep::cuda {

// cached_attention.h
EACH(ExtendCache);
TEAMS(AttendToPages);
EACH(MergeParts);

// cudnn_inputs.h
EACH(SeedDropout);

// cross_entropy.h
PACK_TEAMS(CrossEntropyRows);
PACK_TEAMS(ChooseClasses);

// dropout.h
PACKS(Dropout);
PACKS(Affine);

// elementwise.h
PACKS(Elementwise);
EACH(AddDoubles);

// embedding.h
PACKS(LookUp);
EACH(MergeOccurrences);
PACKS(SumFullBlocks);
PACKS(AddToRows);

// layout.h
PACKS(Cast);
EACH(Transpose);
PACKS(CopyColumns);
PACKS(Epilogue);

// levels.h
PACKS(LookUpLevels);

// losses.h
TEAMS(PointwiseLoss);
TEAMS(SumTotals);
TEAMS(TallyClasses);
TEAMS(TallyColumns);

// optimizers.h
EACH(FindCoefficients<SgdSettings, SgdCoefficients>);
EACH(FindCoefficients<AdamSettings, AdamCoefficients>);
PACK_TEAMS(UpdateParts<SgdStep>);
PACK_TEAMS(UpdateParts<AdamStep>);
TEAMS(SumParts<UpdateChecksums>);

// positions.h
PACKS(AddPositions);
PACKS(SumPositions);
EACH(FindRotations);
PACKS(Rotate);

// recurrent.h
EACH(StepUnits);

// sums.h
STRIPS(ColumnParts<Stored>);
STRIPS(ColumnParts<Elementwise>);
STRIPS(FinishColumns);
TEAMS(ProjectParts<float>);
TEAMS(ProjectParts<double>);
TEAMS(SumParts<Pair>);
TEAMS(ChecksumParts);
TEAMS(SumParts<uint64_t>);

// windows.h
PACKS(MaxPool);
PACKS(MaxPoolGradient);
PACKS(AveragePool);
PACKS(AveragePoolGradient);
EACH(Convolve);
EACH(ConvolveInputGradient);
TEAMS(ConvolveFilterGradient);

}  // namespace lockstep::cuda
