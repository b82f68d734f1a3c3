#include <algorithm>

#include "backends/cpu/kernels.h"

namespace lockstep::cpu {
namespace {

KernelOrError PrepareLookup(const KernelSetup& setup) {
  const int64_t rows = setup.inputs[1].shape[0];
  const int64_t width = setup.inputs[1].shape[1];
  return ParallelKernel(
      setup, {setup.inputs[0].elements(), width}, [=](const KernelArgs& args, Range positions) {
        for (int64_t i = positions.begin; i < positions.end; ++i) {
          const int64_t id = args.in<int32_t>(0)[i];
          CHECK(id >= 0 && id < rows) << "id " << id << " is out of range; did the data change?";
          std::copy_n(args.in(1) + id * width, width, args.out(0) + i * width);
        }
      });
}

// Each thread owns some rows of the table and reads all the ids, so no two add to one row.
KernelOrError PrepareGradient(const KernelSetup& setup) {
  const int64_t positions = setup.inputs[0].elements();
  const int64_t width = setup.inputs[1].shape[1];
  const int64_t padding = setup.attrs.Has("padding_idx") ? setup.attrs.GetInt("padding_idx") : -1;
  return ParallelKernel(
      setup, {setup.outputs[0].shape[0], width}, [=](const KernelArgs& args, Range rows) {
        std::fill_n(args.out(0) + rows.begin * width, rows.size() * width, 0.0F);
        for (int64_t i = 0; i < positions; ++i) {
          const int64_t id = args.in<int32_t>(0)[i];
          if (id < rows.begin || id >= rows.end || id == padding) continue;
          float* row = args.out(0) + id * width;
          std::transform(row, row + width, args.in(1) + i * width, row, std::plus<>());
        }
      });
}

}  // namespace

void RegisterEmbedding(Registry& registry) {
  AddKernel(registry, "embedding", PrepareLookup);
  AddKernel(registry, "embedding_grad", PrepareGradient);
}

}  // namespace lockstep::cpu
