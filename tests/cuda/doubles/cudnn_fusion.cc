#include "tests/cuda/doubles/cudnn_fusion.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "tests/cuda/doubles/numbers.h"

namespace lockstep::doubles::cudnn {
namespace {

using Index = std::array<int64_t, 4>;
// Maps a tensor's id to its elements, laid out by its strides.
using Memory = std::map<int64_t, std::vector<double>>;

Index IndexOf(const Tensor& t, int64_t i) {
  Index index{};
  for (int d = 3; d >= 0; i /= t.dims[d--]) index[d] = i % t.dims[d];
  return index;
}

// Maps an index of `whole` to an offset in `t`. On an axis where `t` is shorter, neighbouring
// indices share an element.
int64_t SharedOffset(const Tensor& t, const Tensor& whole, const Index& index) {
  int64_t offset = 0;
  for (int d = 0; d < 4; ++d) offset += index[d] / (whole.dims[d] / t.dims[d]) * t.strides[d];
  return offset;
}

size_t CountOperands(int64_t mode) {
  switch (mode) {
    case CUDNN_POINTWISE_EXP:
    case CUDNN_POINTWISE_LOG:
    case CUDNN_POINTWISE_IDENTITY:
    case CUDNN_POINTWISE_GEN_INDEX:
      return 1;
    case CUDNN_POINTWISE_BINARY_SELECT:
      return 3;
    default:
      return 2;
  }
}

double Pointwise(const Node& node, const Index& index, const std::array<double, 3>& in) {
  const auto [x, b, t] = in;
  switch (node.mode) {
    case CUDNN_POINTWISE_ADD:
      return x + b;
    case CUDNN_POINTWISE_SUB:
      return x - b;
    case CUDNN_POINTWISE_MUL:
      return x * b;
    case CUDNN_POINTWISE_DIV:
      return x / b;
    case CUDNN_POINTWISE_EXP:
      return std::exp(x);
    case CUDNN_POINTWISE_LOG:
      return std::log(x);
    case CUDNN_POINTWISE_IDENTITY:
      return x;
    case CUDNN_POINTWISE_GEN_INDEX:
      return static_cast<double>(index.at(node.axis));
    case CUDNN_POINTWISE_CMP_GE:
      return x >= b ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT:
      return t != 0 ? x : b;
    default:
      Breach("the double lacks this pointwise mode");
  }
}

double Product(const Node& node, const Memory& memory, const Index& at) {
  const Tensor &a = node.inputs[0], &b = node.inputs[1];
  const auto plane = [&](const Tensor& t) {
    const int64_t head = at[1] / (node.output.dims[1] / t.dims[1]);
    return &memory.at(t.id)[at[0] * t.strides[0] + head * t.strides[1]];
  };
  const double *row = plane(a) + at[2] * a.strides[2], *column = plane(b) + at[3] * b.strides[3];
  double sum = 0;
  for (int64_t k = 0; k < a.dims[3]; ++k) sum += row[k * a.strides[3]] * column[k * b.strides[2]];
  return sum;
}

std::vector<double> Evaluate(const Node& node, const Memory& memory) {
  const Tensor &x = node.inputs[0], &y = node.output;
  if (node.type == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR) return memory.at(x.id);
  std::vector<double> result(Offset(y, Count(y.dims) - 1) + 1);
  if (node.type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR) {
    const bool is_max = node.mode == CUDNN_REDUCE_TENSOR_MAX;
    if (is_max) std::ranges::fill(result, -INFINITY);
    for (int64_t i = 0; i < Count(x.dims); ++i) {
      double& total = result[SharedOffset(y, x, IndexOf(x, i))];
      const double value = memory.at(x.id)[Offset(x, i)];
      total = is_max ? std::max(total, value) : total + value;
    }
    return result;
  }
  for (int64_t i = 0; i < Count(y.dims); ++i) {
    const Index index = IndexOf(y, i);
    if (node.type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) {
      result[Offset(y, i)] = Product(node, memory, index);
      continue;
    }
    std::array<double, 3> in{};
    for (size_t j = 0; j < node.inputs.size(); ++j) {
      in.at(j) = memory.at(node.inputs[j].id)[SharedOffset(node.inputs[j], y, index)];
    }
    result[Offset(y, i)] = Pointwise(node, index, in);
  }
  return result;
}

// `memory` already holds the by-value tensors.
void Run(const std::vector<Node>& nodes, const std::map<int64_t, void*>& pointers, Memory memory) {
  for (const Node& node : nodes) {
    for (const Tensor& t : node.inputs) {
      if (memory.contains(t.id)) continue;
      std::vector<double>& values = memory[t.id];
      values.resize(Offset(t, Count(t.dims) - 1) + 1, NAN);
      for (int64_t i = 0; i < Count(t.dims); ++i)
        values[Offset(t, i)] = Load(pointers.at(t.id), Offset(t, i), IsBf16(t));
    }
    const Tensor& y = node.output;
    std::vector<double> result = Evaluate(node, memory);
    for (double& value : result)
      value = Round(static_cast<float>(value), IsBf16(y) ? kBf16Bits : kFp32Bits);
    for (int64_t i = 0; !y.is_virtual && i < Count(y.dims); ++i) {
      Store(pointers.at(y.id), Offset(y, i), IsBf16(y), static_cast<float>(result[Offset(y, i)]));
    }
    memory[y.id] = std::move(result);
  }
}

}  // namespace

void Check(const Node& node) {
  const auto fits = [](bool holds) {
    Require(holds, "the output's shape does not follow from the inputs'",
            CUDNN_STATUS_BAD_PARAM_SHAPE_MISMATCH);
  };
  const std::vector<int64_t>&x = node.inputs[0].dims, &y = node.output.dims;
  fits(y.size() == 4 &&
       std::ranges::all_of(node.inputs, [](const Tensor& t) { return t.dims.size() == 4; }));
  if (node.type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) {
    const std::vector<int64_t>& b = node.inputs[1].dims;
    fits(x[3] == b[2] && y == std::vector{x[0], x[1], x[2], b[3]} && b[0] == x[0] &&
         x[1] % b[1] == 0);
  } else if (node.type == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR) {
    fits(Count(x) == Count(y));
  } else if (node.type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR) {
    for (int d = 0; d < 4; ++d) fits(y[d] == x[d] || y[d] == 1 || (d == 1 && x[d] % y[d] == 0));
  } else {
    Require(node.inputs.size() == CountOperands(node.mode),
            "the mode takes another number of inputs");
    for (const Tensor& t : node.inputs) {
      for (int d = 0; d < 4; ++d) fits(t.dims[d] == y[d] || t.dims[d] == 1);
    }
  }
}

void CheckFusion(const std::vector<Node>& nodes) {
  std::map<int64_t, Tensor> known;
  std::set<int64_t> unread;
  for (const Node& node : nodes) {
    for (const Tensor& t : node.inputs) {
      const auto [first, is_new] = known.try_emplace(t.id, t);
      Require(!is_new || !t.is_virtual, "a virtual tensor is read before it is computed");
      Require(first->second.dims == t.dims && first->second.strides == t.strides,
              "two tensors share an id", CUDNN_STATUS_BAD_PARAM_DUPLICATED_ENTRIES);
      unread.erase(t.id);
      if (node.type != CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR || t.is_virtual) continue;
      const int features = t.strides[3] == 1 ? 3 : 2;
      Require(IsBf16(t) && t.strides[features] == 1 && t.dims[features] % 8 == 0 &&
                  t.dims[features] <= 128,
              "attention takes 16-bit heads of up to 128 adjacent features, in eights",
              CUDNN_STATUS_NOT_SUPPORTED);
    }
    Require(known.try_emplace(node.output.id, node.output).second, "a tensor is computed twice");
    if (node.output.is_virtual) unread.insert(node.output.id);
  }
  Require(unread.empty(), "nothing reads a virtual tensor");
}

void LaunchFusion(const std::vector<Node>& nodes, const std::map<int64_t, void*>& pointers,
                  void* workspace, cudaStream_t stream) {
  const Range scratch = CheckWorkspace(workspace);
  Memory scalars;
  std::set<int64_t> used;
  const auto check = [&](const Tensor& t) {
    if (t.is_virtual) return;
    used.insert(t.id);
    const void* address = Address(t, pointers, scratch);
    if (t.by_value) scalars[t.id] = {Load(address, 0, /*bf16=*/false)};
  };
  for (const Node& node : nodes) {
    std::ranges::for_each(node.inputs, check);
    check(node.output);
  }
  Require(used.size() == pointers.size(), "the variant pack has a tensor that the graph lacks");
  Enqueue(stream, [=] {
    Scribble(workspace, kWorkspaceBytes);
    Run(nodes, pointers, scalars);
    return true;
  });
}

}  // namespace lockstep::doubles::cudnn
