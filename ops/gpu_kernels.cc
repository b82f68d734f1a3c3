#include "ops/gpu_kernels.h"

#include <utility>

namespace lockstep {
namespace {

// Returns each name that is made of one piece from each list.
Strings Combinations(std::initializer_list<Strings> lists) {
  Strings names = {""};
  for (const Strings& pieces : lists) {
    for (const std::string& start : std::exchange(names, {})) {
      for (const std::string& piece : pieces) names.push_back(start + piece);
    }
  }
  return names;
}

}  // namespace

GpuKernels::GpuKernels()
    : elementwise_pairs({"add+relu", "add+relu_grad", "gelu+mul", "gelu_tanh+mul", "silu+mul",
                         "mul+gelu_grad", "mul+gelu_tanh_grad", "mul+silu_grad"}),
      dropouts({"dropout", "dropout+add"}),
      column_sums(Combinations(
          {{"", "relu_grad&", "gelu_grad&", "gelu_tanh_grad&", "silu_grad&"}, {"sum_rows"}})),
      row_norms(
          Combinations({{"", "add&", "dropout&", "dropout+add&"}, {"layer_norm", "rms_norm"}})),
      row_norm_gradients(Combinations(
          {{"layer_norm_grad", "rms_norm_grad"},
           {"", "+add"},
           {"", "&cast", "&sum_rows", "&sum_rows&cast", "&dropout", "&dropout&sum_rows"}})),
      batch_norms(Combinations({{"batch_norm", "global_batch_norm"}, {"", "+add"}, {"", "+relu"}})),
      batch_norm_gradients(Combinations(
          {{"", "relu_grad&", "add+relu_grad&"}, {"batch_norm_grad", "batch_norm_grad_sums"}})),
      embedding_gradients({"embedding_grad", "embedding_grad+add"}),
      convolutions({"conv2d", "conv2d+relu"}),
      products({"matmul", "matmul+add", "matmul&gelu_tanh"}) {}

Strings GpuKernels::All() const {
  Strings all = {"place_strided+add"};  // Every back end has the kernels of ops/general.
  for (const Strings* list :
       {&elementwise_pairs, &dropouts, &column_sums, &row_norms, &row_norm_gradients, &batch_norms,
        &batch_norm_gradients, &embedding_gradients, &convolutions, &products}) {
    all.insert(all.end(), list->begin(), list->end());
  }
  return all;
}

}  // namespace lockstep
