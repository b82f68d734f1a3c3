#ifndef LOCKSTEP_BACKENDS_CPU_ELEMENTWISE_H_
#define LOCKSTEP_BACKENDS_CPU_ELEMENTWISE_H_

#include <cstdint>
#include <map>
#include <string>

namespace lockstep::cpu {

struct ElementwiseLoop {
  int operands;
  // `out` may be either operand. With one operand, `b` is ignored.
  void (*run)(const float* a, const float* b, float* out, int64_t count);
};

// Returns each op's loop for this processor, by the op's name.
std::map<std::string, ElementwiseLoop> ElementwiseLoops();

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_ELEMENTWISE_H_
