#ifndef LOCKSTEP_CORE_TRAIN_PARAMETER_GROUPS_H_
#define LOCKSTEP_CORE_TRAIN_PARAMETER_GROUPS_H_

#include <span>
#include <vector>

#include "core/model/model.h"
#include "core/train/job.h"

namespace lockstep {

// Gives each variable's group, counted from 1, or 0 if it is in none. A shared tensor matches by
// any of its names. Refuses a tensor in two groups, and a pattern that matches nothing trained.
absl::StatusOr<std::vector<int>> AssignGroups(std::span<const ParameterGroup> groups,
                                              const Model& model);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_PARAMETER_GROUPS_H_
