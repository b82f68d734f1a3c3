#ifndef LOCKSTEP_CORE_MODEL_INITIAL_VALUES_H_
#define LOCKSTEP_CORE_MODEL_INITIAL_VALUES_H_

#include <cstdint>

#include "core/model/model.h"

namespace lockstep {

// Fills the variable's bytes by its initializer. The values depend on the seed and its name alone.
void Initialize(const Variable& variable, uint64_t seed, char* data);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_INITIAL_VALUES_H_
