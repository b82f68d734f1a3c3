#include "backends/cuda/kernels/embedding.h"

#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {
namespace {

KernelOrError PrepareLookup(const KernelSetup& setup) {
  const int64_t count = setup.outputs[0].elements();
  const Shape table = setup.inputs[1].shape;
  return MakeKernel(setup, {}, [=](KernelRun& run) {
    run.Packs(count, table[1],
              LookUp{run.in<int32_t>(0), run.floats_in(1), run.floats_out(0), table[0], table[1]});
  });
}

// Returns whichever of the two buffers holds the result.
const Occurrence* Sort(KernelRun& run, const int32_t* ids, int64_t count, Occurrence* sorted,
                       Occurrence* spare) {
  int64_t length = 1;
  do {
    run.Each(count, MergeOccurrences{ids, sorted, spare, count, length});
    std::swap(sorted, spare);
    length *= MergeOccurrences::kWays;
  } while (length < count);
  return sorted;
}

KernelOrError PrepareEmbeddingGradient(const KernelSetup& setup, std::string_view op) {
  const bool adds = Includes(op, "add");
  const int64_t count = setup.inputs[0].elements();
  if (count > UINT32_MAX) return Invalid("a micro-batch on a GPU may have at most 2^32 - 1 ids");
  const TensorSpec table = setup.outputs[0];
  const int64_t width = table.shape[1];
  const int64_t padding = setup.attrs.Has("padding_idx") ? setup.attrs.GetInt("padding_idx") : -1;
  const int64_t blocks = count / Occurrences::kBlock;
  Scratch scratch;
  const std::array buffers = {scratch.Add<Occurrence>(count), scratch.Add<Occurrence>(count)};
  const auto block_sums = scratch.Add(blocks * width);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    if (!adds) {
      run.Try([&] { return run.stream.Zero(run.out(0), table.bytes()); });
    } else if (run.inputs.back() != run.outputs[0]) {
      run.Packs(table.elements(), width, Cast{run.floats_in(2), run.floats_out(0)});
    }
    const Occurrences all = {
        Sort(run, run.in<int32_t>(0), count, run.at(buffers[0]), run.at(buffers[1])), count,
        run.floats_in(1), width, run.at(block_sums)};
    run.Packs(blocks * width, width, SumFullBlocks{all});
    run.Packs(count * width, width, AddToRows{all, run.floats_out(0), table.shape[0], padding});
  });
}

}  // namespace

void RegisterEmbedding(Registry& registry) {
  AddKernel(registry, "embedding", PrepareLookup);
  AddKernels(registry, GpuKernels().embedding_gradients, PrepareEmbeddingGradient);
}

}  // namespace lockstep::cuda
