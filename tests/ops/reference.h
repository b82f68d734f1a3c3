// Slow, obvious float64 versions of the layers, in PyTorch's layouts.

#ifndef LOCKSTEP_TESTS_OPS_REFERENCE_H_
#define LOCKSTEP_TESTS_OPS_REFERENCE_H_

#include <functional>
#include <span>

#include "core/base/attrs.h"
#include "tests/support/testing.h"

namespace lockstep::test::reference {

// A layer's inputs, then its tensors in the order in which it adds them.
using Operands = std::span<const Array>;

Array Map(Array x, const std::function<double(double)>& f);
Array Matmul(const Array& a, const Array& b, bool transpose_a, bool transpose_b);
Array Linear(Operands in);
Array Embedding(Operands in);
Array Concat(Operands in, size_t axis);
Array ChannelsLast(const Array& x);

// Every entry is [rows, columns].
struct Geometry {
  Ints output;
  Ints stride = {1, 1};
  Ints padding = {0, 0};  // Before the image.
  Ints dilation = {1, 1};
};
Array Conv2d(Operands in, const Geometry& geometry);

enum class Pool { kMax, kMeanOfImage, kMeanWithPadding };
Array Pool2d(const Array& x, Pool pool, const Ints& kernel, const Geometry& geometry);

// Operands after x are the weight and the bias, where present.
Array LayerNorm(Operands in, int64_t width, double eps);
Array BatchNorm(Operands in, double eps);
// The operands are x, weight, bias, mean and variance.
Array FixedBatchNorm(Operands in, double eps);
Array RmsNorm(Operands in, int64_t width, double eps);

// These take [N, L, heads * head_dim].
Array Rope(const Array& x, int64_t head_dim, double theta);
// `mask` gives dropout's factor for (sample, head, query, key).
Array Attention(const Array& q, const Array& k, const Array& v, int64_t heads, bool causal,
                const std::function<double(const Shape&)>& mask = nullptr);

}  // namespace lockstep::test::reference

#endif  // LOCKSTEP_TESTS_OPS_REFERENCE_H_
