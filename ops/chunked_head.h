// A model's last linear layer and its cross-entropy as one op, which goes through the rows in
// chunks, so that the logits never exist whole. Only a pass adds it.
//
//   linear_cross_entropy  features [R, D], weight, int32 classes [N, P], optional bias [C] -> the
//                         weight's gradient, LossTotals, the features' gradient, the bias's
//                         gradient, tallies
//
// An output that is not wanted has no elements. The attributes are those of the matmul and of the
// cross_entropy, and `has_bias`, `chunk_rows` and `class_multiple`.

#ifndef LOCKSTEP_OPS_CHUNKED_HEAD_H_
#define LOCKSTEP_OPS_CHUNKED_HEAD_H_

#include "core/graph/kernel.h"

namespace lockstep {

inline constexpr std::string_view kChunkedHeadOp = "linear_cross_entropy";
// The attribute of the cross_entropy of one chunk, whose logits may be bf16.
inline constexpr std::string_view kIsChunk = "is_chunk";
// The attribute of a chunk's nodes if the logits' rows are padded.
inline constexpr std::string_view kUnpaddedClasses = "unpadded_classes";

struct HeadChunks {
  // Each chunk reads the weight and adds to its gradient, so it needs enough rows to pay for that.
  // This is the least, and a chunk may have up to twice as many.
  int64_t rows;
  // With fewer classes, the logits are no larger than a model's other activations.
  int64_t min_classes = 2048;
  // The rows of the logits are padded to a multiple of this. Above 1, the device's matmul and
  // sum_rows must leave out the columns that an operand has beyond what the others need.
  int64_t class_multiple = 1;
};

// A GPU's tensor cores need aligned rows.
inline constexpr HeadChunks kGpuHeadChunks = {.rows = 4096, .class_multiple = 64};

void RegisterChunkedHeadOp(Registry& registry);

// Makes this kind of device compute large heads in chunks. The op's kernel is made of the device's
// other kernels, so call this after the one for matmul is registered.
void RegisterChunkedHead(Registry& registry, std::string_view device_kind, HeadChunks chunks);

// The pass. It leaves a head alone if anything else reads its logits or their gradient.
Graph ChunkHeads(Graph graph, HeadChunks chunks);

// The kernel. If `adds`, it is fused with an addition to the weight's gradient.
KernelOrError PrepareChunkedHead(const KernelSetup& setup, bool adds);

struct HeadInput {
  enum { kFeatures, kWeight, kTargets, kBias, kCount };
};
struct HeadOutput {
  enum { kWeightGradient, kTotals, kFeaturesGradient, kBiasGradient, kTallies, kCount };
};

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_CHUNKED_HEAD_H_
