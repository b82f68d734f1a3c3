// Graphs of products, pointwise operations, reductions and reshapes, in the double of cuDNN. It
// evaluates them node by node. It holds them to the documented limits of fused attention, but
// cannot tell whether the library would recognize their pattern.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_CUDNN_FUSION_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_CUDNN_FUSION_H_

#include "tests/cuda/doubles/cudnn_engines.h"

namespace lockstep::doubles::cudnn {

// These work like Check and Launch in cudnn_engines.h.
void Check(const Node& node);
void CheckFusion(const std::vector<Node>& nodes);
void LaunchFusion(const std::vector<Node>& nodes, const std::map<int64_t, void*>& pointers,
                  void* workspace, cudaStream_t stream);

}  // namespace lockstep::doubles::cudnn

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_CUDNN_FUSION_H_
