// Checks a graph of general ops against float64 loops.

#ifndef LOCKSTEP_TESTS_OPS_GENERAL_CHECK_H_
#define LOCKSTEP_TESTS_OPS_GENERAL_CHECK_H_

#include <functional>
#include <vector>

#include "ops/general/general.h"
#include "tests/ops/reference.h"

namespace lockstep::test {

using Ids = std::vector<ValueId>;
using GraphBuilder = std::function<absl::StatusOr<ValueId>(Graph&, const Ids& inputs)>;

// Returns numbers between -2 and 2 that bf16 holds exactly. None is a multiple of 1/64, so none
// lies on a function's kink.
Array OddSteps(const Shape& shape, std::mt19937_64& random);

// Calls `visit` with each index of a tensor, in order.
void ForEachIndex(const Shape& shape, const std::function<void(const Shape&)>& visit);
// Returns the place of `index` in an array that is broadcast.
size_t BroadcastOffset(const Array& array, const Shape& index);

// Returns the result, and then the gradient of its sum for each input that has one.
std::vector<Array> RunWithGradients(const GraphBuilder& build, const std::vector<Array>& inputs);

// Compares the result with `expected`, and the gradients of the first `differentiated` inputs with
// finite differences. It does so on each instruction set, and checks that threads change no bit.
// Then it stores values as bf16, in several mixes.
void CheckGeneral(const GraphBuilder& build, const std::vector<Array>& inputs,
                  const std::function<Array(reference::Operands)>& expected,
                  size_t differentiated = SIZE_MAX);

// Returns the ops of the nodes that lead to a result.
Strings LiveOps(const Graph& graph);

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_OPS_GENERAL_CHECK_H_
