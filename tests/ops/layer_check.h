// Checks a layer's output against a reference, and its gradients against finite differences.

#ifndef LOCKSTEP_TESTS_OPS_LAYER_CHECK_H_
#define LOCKSTEP_TESTS_OPS_LAYER_CHECK_H_

#include <functional>
#include <string>
#include <vector>

#include "core/train/job.h"
#include "tests/ops/reference.h"

namespace lockstep::test {

// Calls body(threads) for one thread and for several, on each instruction set that this processor
// and the kernels have in common. If another device is under test, it calls `body` once.
void ForEachCpuVariant(const std::function<void(int threads)>& body);

// Returns the norm of the difference, divided by the norm of `expected`.
double RelativeError(const Array& actual, const Array& expected);

// Compares `gradient` with central differences of `f` at `x`: along one random direction, which
// involves every element, and for some single elements.
void ExpectGradient(const Array& gradient, const Array& x,
                    const std::function<double(const Array&)>& f, std::mt19937_64& random);

struct LayerCase {
  // The first layer takes all the inputs, and each later one takes the previous layer.
  std::vector<LayerSpec> layers;
  std::vector<Shape> inputs;
  std::function<Array(reference::Operands)> expected;
  Strings freeze;
  double input_scale = 1;
  std::optional<LoraSpec> lora;
};

// Inputs with three or more axes are tried in both layouts.
void CheckLayers(const LayerCase& layer_case);

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_OPS_LAYER_CHECK_H_
