// What every device's kernel for a recurrent cell shares. recurrent_math.inc has the formulas.

#ifndef LOCKSTEP_OPS_RECURRENT_CELL_H_
#define LOCKSTEP_OPS_RECURRENT_CELL_H_

#include <cstdint>

#include "core/tensor/float_ptr.h"

namespace lockstep {

enum class Cell { kLstm, kGru, kRnnTanh, kRnnRelu };

// These two count the values that each hidden unit has at each step.
constexpr int64_t GatesOf(Cell cell) {
  if (cell == Cell::kLstm) return 4;
  return cell == Cell::kGru ? 3 : 1;
}
constexpr int64_t KeptBy(Cell cell) { return cell == Cell::kLstm || cell == Cell::kGru ? 5 : 1; }

// The work between two products, for all samples at one time. Each array has a row for each sample,
// with one or more runs of `units` numbers. Only an LSTM has `c`.
struct CellStep {
  struct Forward {
    ConstFloatPtr gates;
    const float* product;  // Of the previous h and the weight, with the bias.
    const float* previous_h;
    const float* previous_c;  // It may be `c`.
    float* h;
    float* c;
    float* saved_h;  // Gets the previous h.
    float* kept;
  };
  struct Backward {
    const float* dy;
    const float* kept;
    // These two come with the gradient from later steps. They get that of the previous state,
    // except for the part that passes through the product.
    float* dh;
    float* dc;
    FloatPtr gates_gradient;
    FloatPtr product_gradient;  // Only a GRU has it. In other cells it equals the gates' gradient.
  };

  Cell cell;
  bool is_backward;
  int64_t samples;
  int64_t units;
  FloatPtr operand{};  // Gets the next product's left operand: h, or the product's gradient.
  Forward forward{};
  Backward backward{};
};

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_RECURRENT_CELL_H_
