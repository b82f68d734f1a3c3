#ifndef LOCKSTEP_CORE_MODEL_INITIAL_VALUES_H_
#define LOCKSTEP_CORE_MODEL_INITIAL_VALUES_H_

#include <cstdint>

#include "core/model/model.h"

namespace lockstep {

// Fills `data` as the variable's initializer says. Random values depend only on the seed and the
// variable's name.
void Initialize(const Variable& variable, uint64_t seed, char* data);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_INITIAL_VALUES_H_
