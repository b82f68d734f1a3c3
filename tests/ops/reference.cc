#include "tests/ops/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lockstep::test::reference {
namespace {

// The array whose element at each index is f(index).
Array Tabulate(const Shape& shape, const std::function<double(const Shape&)>& f) {
  Array array = Array::Filled(shape, 0);
  Shape index(shape.size());
  for (double& value : array.values) {
    value = f(index);
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
  return array;
}

// Calls visit(i, j, row, column) for each tap of the window of output pixel `at`.
template <typename Visit>
void ForEachTap(const Shape& at, const Ints& kernel, const Geometry& g, Visit visit) {
  for (int64_t i = 0; i < kernel[0]; ++i) {
    for (int64_t j = 0; j < kernel[1]; ++j) {
      visit(i, j, at[2] * g.stride[0] + i * g.dilation[0] - g.padding[0],
            at[3] * g.stride[1] + j * g.dilation[1] - g.padding[1]);
    }
  }
}

bool Inside(const Array& image, int64_t row, int64_t column) {
  return row >= 0 && row < image.shape[2] && column >= 0 && column < image.shape[3];
}

// Normalizes the elements that share a group; `feature` picks an element's weight and bias.
Array Normalize(Operands in, double eps, size_t groups, const std::function<size_t(size_t)>& group,
                const std::function<size_t(size_t)>& feature) {
  Array y = in[0];
  const double count = static_cast<double>(y.values.size()) / static_cast<double>(groups);
  std::vector<double> mean(groups);
  std::vector<double> variance(groups);
  for (size_t i = 0; i < y.values.size(); ++i) mean[group(i)] += y.values[i] / count;
  for (size_t i = 0; i < y.values.size(); ++i) {
    y.values[i] -= mean[group(i)];
    variance[group(i)] += y.values[i] * y.values[i] / count;
  }
  for (size_t i = 0; i < y.values.size(); ++i) {
    y.values[i] /= std::sqrt(variance[group(i)] + eps);
    if (in.size() > 1) y.values[i] *= in[1].values[feature(i)];
    if (in.size() > 2) y.values[i] += in[2].values[feature(i)];
  }
  return y;
}

}  // namespace

Array Map(Array x, const std::function<double(double)>& f) {
  std::ranges::transform(x.values, x.values.begin(), f);
  return x;
}

Array Matmul(const Array& a, const Array& b, bool transpose_a, bool transpose_b) {
  const int64_t m = a.shape[transpose_a ? 1 : 0];
  const int64_t k = a.shape[transpose_a ? 0 : 1];
  const int64_t n = b.shape[transpose_b ? 0 : 1];
  return Tabulate({m, n}, [&](const Shape& at) {
    double sum = 0;
    for (int64_t i = 0; i < k; ++i) {
      sum += a.values[transpose_a ? i * m + at[0] : at[0] * k + i] *
             b.values[transpose_b ? at[1] * k + i : i * n + at[1]];
    }
    return sum;
  });
}

Array Linear(Operands in) {
  Shape shape = in[0].shape;
  Array y =
      Matmul({{NumElements(shape) / shape.back(), shape.back()}, in[0].values}, in[1], false, true);
  shape.back() = in[1].shape[0];
  for (size_t i = 0; i < y.values.size() && in.size() > 2; ++i) {
    y.values[i] += in[2].values[i % shape.back()];
  }
  return {shape, y.values};
}

Array Embedding(Operands in) {
  Shape shape = in[0].shape;
  shape.push_back(in[1].shape[1]);
  return Tabulate(
      shape, [&](const Shape& at) { return in[1].at({std::llround(in[0].at(at)), at.back()}); });
}

Array Concat(Operands in, size_t axis) {
  Shape shape = in[0].shape;
  for (const Array& part : in.subspan(1)) shape[axis] += part.shape[axis];
  return Tabulate(shape, [&](Shape at) {
    size_t part = 0;
    while (at[axis] >= in[part].shape[axis]) at[axis] -= in[part++].shape[axis];
    return in[part].at(at);
  });
}

Array ChannelsLast(const Array& x) {
  Shape shape = x.shape;
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  return Tabulate(shape, [&](Shape at) {
    std::rotate(at.begin() + 1, at.end() - 1, at.end());
    return x.at(at);
  });
}

Array Conv2d(Operands in, const Geometry& geometry) {
  const Array& x = in[0];
  const Array& w = in[1];
  const int64_t depth = w.shape[1];
  const int64_t filters_per_group = w.shape[0] / (x.shape[1] / depth);
  const Ints kernel = {w.shape[2], w.shape[3]};
  return Tabulate(
      {x.shape[0], w.shape[0], geometry.output[0], geometry.output[1]}, [&](const Shape& at) {
        double sum = in.size() > 2 ? in[2].values[at[1]] : 0;
        for (int64_t c = 0; c < depth; ++c) {
          const int64_t plane = at[0] * x.shape[1] + at[1] / filters_per_group * depth + c;
          ForEachTap(at, kernel, geometry, [&](int64_t i, int64_t j, int64_t row, int64_t column) {
            if (!Inside(x, row, column)) return;
            sum += x.values[(plane * x.shape[2] + row) * x.shape[3] + column] *
                   w.values[((at[1] * depth + c) * kernel[0] + i) * kernel[1] + j];
          });
        }
        return sum;
      });
}

Array Pool2d(const Array& x, Pool pool, const Ints& kernel, const Geometry& geometry) {
  return Tabulate(
      {x.shape[0], x.shape[1], geometry.output[0], geometry.output[1]}, [&](const Shape& at) {
        std::vector<double> taps;
        ForEachTap(at, kernel, geometry, [&](int64_t, int64_t, int64_t row, int64_t column) {
          if (Inside(x, row, column)) {
            taps.push_back(x.at({at[0], at[1], row, column}));
          } else if (pool == Pool::kMeanWithPadding && row < x.shape[2] + geometry.padding[0] &&
                     column < x.shape[3] + geometry.padding[1]) {
            taps.push_back(0);
          }
        });
        if (pool == Pool::kMax) return std::ranges::max(taps);
        return std::reduce(taps.begin(), taps.end()) / static_cast<double>(taps.size());
      });
}

Array LayerNorm(Operands in, int64_t width, double eps) {
  return Normalize(
      in, eps, in[0].values.size() / width, [=](size_t i) { return i / width; },
      [=](size_t i) { return i % width; });
}

Array BatchNorm(Operands in, double eps) {
  const int64_t channels = in[0].shape[1];
  const int64_t plane = NumElements(in[0].shape) / in[0].shape[0] / channels;
  const auto channel = [=](size_t i) { return i / plane % channels; };
  return Normalize(in, eps, channels, channel, channel);
}

Array FixedBatchNorm(Operands in, double eps) {
  return Tabulate(in[0].shape, [&](const Shape& at) {
    const auto of = [&](size_t operand) { return in[operand].values[at[1]]; };
    return (in[0].at(at) - of(3)) / std::sqrt(of(4) + eps) * of(1) + of(2);
  });
}

Array RmsNorm(Operands in, int64_t width, double eps) {
  Array y = in[0];
  for (auto row = y.values.begin(); row != y.values.end(); row += width) {
    const double squares = std::inner_product(row, row + width, row, 0.0);
    for (int64_t i = 0; i < width; ++i) {
      row[i] *= (in.size() > 1 ? in[1].values[i] : 1) /
                std::sqrt(squares / static_cast<double>(width) + eps);
    }
  }
  return y;
}

Array Rope(const Array& x, int64_t head_dim, double theta) {
  const int64_t half = head_dim / 2;
  return Tabulate(x.shape, [&](const Shape& at) {
    const double exponent = -2 * static_cast<double>(at[2] % half) / static_cast<double>(head_dim);
    const double angle = static_cast<double>(at[1]) * std::pow(theta, exponent);
    const bool is_first = at[2] % head_dim < half;
    const double partner = x.at({at[0], at[1], is_first ? at[2] + half : at[2] - half});
    return x.at(at) * std::cos(angle) + (is_first ? -partner : partner) * std::sin(angle);
  });
}

Array Attention(const Array& q, const Array& k, const Array& v, int64_t heads, bool causal,
                const std::function<double(const Shape&)>& mask) {
  const int64_t length = q.shape[1];
  const int64_t size = q.shape[2] / heads;
  const int64_t group = q.shape[2] / k.shape[2];
  Array y = Array::Filled(q.shape, 0);
  Tabulate({q.shape[0], heads, length}, [&](const Shape& at) {
    const size_t own = q.Offset({at[0], at[2], at[1] * size});
    const size_t first = k.Offset({at[0], 0, at[1] / group * size});
    std::vector<double> weights(causal ? at[2] + 1 : length);
    for (int64_t key = 0; key < std::ssize(weights); ++key) {
      const double* query = &q.values[own];
      const double score =
          std::inner_product(query, query + size, &k.values[first + key * k.shape[2]], 0.0);
      weights[key] = std::exp(score / std::sqrt(size));
    }
    const double total = std::reduce(weights.begin(), weights.end());
    for (int64_t key = 0; key < std::ssize(weights); ++key) {
      const double weight = weights[key] / total * (mask ? mask({at[0], at[1], at[2], key}) : 1);
      for (int64_t i = 0; i < size; ++i)
        y.values[own + i] += weight * v.values[first + key * k.shape[2] + i];
    }
    return 0;
  });
  return y;
}

}  // namespace lockstep::test::reference
