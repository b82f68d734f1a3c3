// The operations and engines behind the double of cuDNN's backend API.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_CUDNN_ENGINES_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_CUDNN_ENGINES_H_

#include <cudnn_graph.h>

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tests/cuda/doubles/range.h"

namespace lockstep::doubles::cudnn {

// Thrown inside the double, and returned as a status from its entry points.
struct Refusal {
  cudnnStatus_t status;
  std::string why;
};

inline void Require(bool holds, std::string_view why,
                    cudnnStatus_t status = CUDNN_STATUS_BAD_PARAM) {
  if (!holds) throw Refusal{status, std::string(why)};
}

// Dimensions are NCHW, or KCRS for a filter, whatever the layout.
struct Tensor {
  int64_t id, alignment;
  cudnnDataType_t type;
  std::vector<int64_t> dims, strides;
  bool by_value;
  bool output = false;
  bool is_virtual = false;
};

inline bool IsBf16(const Tensor& t) { return t.type == CUDNN_DATA_BFLOAT16; }

// A convolution's gradients take the roles of the tensors that they are gradients of.
enum Role {
  kNoRole,
  kX,
  kW,
  kY,
  kDx,
  kDy,
  kScale,
  kBias,
  kDScale,
  kDBias,
  kMean,
  kInvStd,
  kEpsilon
};

// An operation that engines run only as part of a graph; see cudnn_fusion.h.
struct Node {
  cudnnBackendDescriptorType_t type;
  int64_t mode = 0, axis = 0;  // These belong to a pointwise operation or a reduction.
  std::vector<Tensor> inputs;
  Tensor output;
};

struct Operation {
  using Pair = std::array<int64_t, 2>;

  cudnnBackendDescriptorType_t type;
  std::map<Role, Tensor> tensors;
  double alpha = 1, beta = 0;
  Pair window = {}, stride = {}, before = {}, after = {}, dilation = {1, 1};
  bool flips_filter = false, counts_padding = false;
  std::vector<Node> nodes;  // A fused graph uses this instead of all the fields above.
};

// The engines are listed in the order in which the heuristics return them.
enum Engine { kUnbuildable, kNondeterministic, kDownConverting, kTensorCore, kPlain };

inline constexpr int64_t kWorkspaceBytes = 4096;

int64_t Count(const std::vector<int64_t>& dims);
// Returns the offset of the i-th element, counted in packed order.
int64_t Offset(const Tensor& t, int64_t i);
// Checks and returns a tensor's address in a variant pack.
void* Address(const Tensor& t, const std::map<int64_t, void*>& pointers, const Range& workspace);
Range CheckWorkspace(void* workspace);

// These refuse what is malformed, or what no engine supports.
void Check(const Tensor& tensor);
void Check(const Operation& op);

std::vector<Engine> Heuristics(const Operation& op, cudnnBackendHeurMode_t mode);
std::vector<cudnnBackendNumericalNote_t> Notes(Engine engine);

// Checks the pointers, which are keyed by unique id, and queues the work.
void Launch(const Operation& op, Engine engine, const std::map<int64_t, void*>& pointers,
            void* workspace, cudaStream_t stream);

}  // namespace lockstep::doubles::cudnn

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_CUDNN_ENGINES_H_
