#ifndef LOCKSTEP_COMM_SUM_H_
#define LOCKSTEP_COMM_SUM_H_

#include "comm/group.h"

namespace lockstep::comm {

// A sum of floats over a group's ranks, in host memory.
struct Sum {
  const char* source;
  char* target;   // It may be the source, or a slice of it.
  int64_t count;  // Of the target.
  DType dtype;
  bool scatters = false;  // The source has a slice for each rank, and each gets the sum of its own.
  int divisor = 1;
};

// It sums one window at a time, each as a transaction. The source can thus be read again after a
// fault, though no copy of it is kept.
absl::Status Run(Group& group, const Sum& sum);

}  // namespace lockstep::comm

#endif  // LOCKSTEP_COMM_SUM_H_
