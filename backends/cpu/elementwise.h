#ifndef LOCKSTEP_BACKENDS_CPU_ELEMENTWISE_H_
#define LOCKSTEP_BACKENDS_CPU_ELEMENTWISE_H_

#include <cstdint>
#include <map>
#include <string>

#include "core/tensor/float_ptr.h"

namespace lockstep::cpu {

struct ElementwiseLoop {
  int operands;
  // `out` may be either operand. With one operand, `b` is ignored.
  void (*run)(ConstFloatPtr a, ConstFloatPtr b, FloatPtr out, int64_t count);
};

// Returns each op's loop for this processor, by the op's name.
std::map<std::string, ElementwiseLoop> ElementwiseLoops();

// That of the instruction set which Highway has chosen.
int64_t FloatsInVector();

// Copies numbers, and rounds or widens them if the types differ.
void CastFloats(ConstFloatPtr from, FloatPtr to, int64_t count);

// `sum` may be either operand.
void AddFloats(ConstFloatPtr a, ConstFloatPtr b, FloatPtr sum, int64_t count);

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_ELEMENTWISE_H_
