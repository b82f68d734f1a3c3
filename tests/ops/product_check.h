// Checks an op that rounds in bf16 against a float64 reference and finite differences.

#ifndef LOCKSTEP_TESTS_OPS_PRODUCT_CHECK_H_
#define LOCKSTEP_TESTS_OPS_PRODUCT_CHECK_H_

#include "core/graph/graph.h"
#include "tests/ops/layer_check.h"

namespace lockstep::test {

struct ProductCase {
  std::vector<Shape> operands;
  std::function<absl::StatusOr<ValueId>(Graph&, const std::vector<ValueId>&)> apply;
  std::function<Array(reference::Operands)> expected;
  double operand_scale = 1;  // A power of two.
  // The bound on each result's relative error. cuDNN rounds its results, and may be a last bit off.
  double bf16_error = 1.2e-2;
};

// Checks float32 against the reference, and then bf16 against float32. Operands are random numbers
// that bf16 holds exactly.
void CheckProduct(const ProductCase& c);

// Applies the case to operands of its shapes, without running it.
absl::Status InferProduct(const ProductCase& c);

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_OPS_PRODUCT_CHECK_H_
