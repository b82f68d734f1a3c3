// The bodies of the general ops' kernels. A body holds the addresses and settings with which
// bodies.inc computes one item of a walk. Every back end compiles them.

#ifndef LOCKSTEP_OPS_GENERAL_BODIES_H_
#define LOCKSTEP_OPS_GENERAL_BODIES_H_

#include <cmath>
#include <variant>

#include "core/tensor/float_ptr.h"
#include "ops/dropout.h"
#include "ops/general/walk.h"

namespace lockstep::general {

// The elementwise functions of formulas.inc, by their number of operands. A gradient's first
// operand is the gradient of the function's result.
// clang-format off
enum class Function : uint8_t {
  kAbs, kSign, kExp, kExpm1, kLog, kLog1p, kSqrt, kRsqrt, kSquare, kCube, kSin, kCos, kErf, kFloor,
  kCeil, kRound, kTrunc, kSoftplus, kHardswish, kHardsigmoid, kWhole, kSame,

  kAdd, kSub, kMul, kDiv, kPow, kAtan2, kRemainder, kMinimum, kMaximum, kLeakyRelu, kEq, kNe, kLt,
  kLe, kAbsGrad, kExpm1Grad, kLog1pGrad, kSqrtGrad, kRsqrtGrad, kSquareGrad, kCubeGrad, kSinGrad,
  kCosGrad, kErfGrad, kSoftplusGrad, kHardswishGrad, kHardsigmoidGrad, kSlopeGrad, kDivisorGrad,

  kWhere, kClamp, kHardtanh, kMulAdd, kPlaceIfEqual, kBaseGrad, kExponentGrad, kModulusGrad,
  kAtan2Grad, kLargerGrad, kLeakyReluGrad,

  kClampGrad, kLowerBoundGrad, kUpperBoundGrad, kHardtanhGrad,
};
// clang-format on

// Channel i is operand i's. An operand whose address is null is its number.
template <int kOperands>
struct MapBody {
  Function function;
  std::array<ConstFloatPtr, kOperands> operands;
  std::array<float, kOperands> numbers;
  FloatPtr y;
};

// A null `x` gives zeros. The addend lies as `y` does, and may be null.
struct CopyBody {
  ConstFloatPtr x;
  ConstFloatPtr addend;
  FloatPtr y;
};

enum class Reduction : uint8_t { kSum, kMax, kMin };

// Each lane reduces one part of the terms, which are the elements of `a`, or their products with
// those of `b`. The walk's channel kPart counts the parts.
struct ReduceBody {
  static constexpr int kPart = 2;

  Reduction reduction;
  ConstFloatPtr a;
  ConstFloatPtr b;
  FloatPtr y;
  Walk terms;
  int64_t terms_in_part;
  // If this is not 0, the lanes share a line of terms, and so many reach its last stretch. Each run
  // then gives one number.
  int64_t last_lanes;
};

// The walk's channel kRow counts the sparse matrix's rows.
struct ResampleBody {
  static constexpr int kRow = 1;
  struct Entry {
    int64_t offset;  // In `x`.
    float weight;
  };

  ConstFloatPtr x;
  FloatPtr y;
  const int64_t* starts;
  const Entry* entries;
};

// Each lane sums a line, whose stride may be negative.
struct CumulativeSumBody {
  ConstFloatPtr x;
  float* y;
  int64_t first;
  int64_t size;
  int64_t stride;
};

// The indices are in channel 1, and name elements on an axis of `x`.
struct GatherBody {
  ConstFloatPtr x;
  const float* indices;
  FloatPtr y;
  int64_t size;
  int64_t stride;
};

// Each lane owns a line of `dx`, and adds to it all terms of `dy` that were gathered from there.
struct ScatterBody {
  ConstFloatPtr dy;
  const float* indices;
  float* dx;
  int64_t size;
  int64_t stride;
  Walk terms;
};

// Channel 0 counts the samples, and channel 1 the elements of one.
struct DrawBody {
  const DrawPosition* position;
  float* y;
  int64_t layer;
  bool per_sample;
  bool is_normal;
};

struct ToIndicesBody {
  const float* x;
  int32_t* indices;
  int32_t last;
};

struct FromIndicesBody {
  const int32_t* indices;
  float* y;
};

using Body = std::variant<MapBody<1>, MapBody<2>, MapBody<3>, MapBody<4>, CopyBody, ReduceBody,
                          ResampleBody, CumulativeSumBody, GatherBody, ScatterBody, DrawBody,
                          ToIndicesBody, FromIndicesBody>;

}  // namespace lockstep::general

#endif  // LOCKSTEP_OPS_GENERAL_BODIES_H_
