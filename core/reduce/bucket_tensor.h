#ifndef LOCKSTEP_CORE_REDUCE_BUCKET_TENSOR_H_
#define LOCKSTEP_CORE_REDUCE_BUCKET_TENSOR_H_

#include <string>

#include "core/base/arithmetic.h"

namespace lockstep {

// Where one tensor lies in the buckets that the ranks add up.
struct BucketTensor {
  int bucket;
  Range elements;
  std::string name;  // For messages: "the gradient of head.weight".
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_REDUCE_BUCKET_TENSOR_H_
