// Whether machines belong together, and the words for it. Only for this folder's sources.

#ifndef LOCKSTEP_CORE_CLUSTER_ADMISSION_H_
#define LOCKSTEP_CORE_CLUSTER_ADMISSION_H_

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "proto/coordinator.pb.h"

namespace lockstep {

// Both are INVALID_ARGUMENT, and name what differs.
absl::Status CheckSameFacts(const v1::JoinRequest& applicant, const v1::JoinRequest& others);
absl::Status CheckSameRun(const v1::JoinRequest& applicant, const std::string& run,
                          const std::string& holder);

// Fills in the values that `others` could not know.
void AdoptFacts(const v1::JoinRequest& applicant, v1::JoinRequest& others);

// The first few of a container: "a, b and 3 more".
template <typename List>
std::string NameSome(const List& list, std::string_view separator = ", ") {
  constexpr size_t kMostNamed = 8;
  return ListFirst(list, kMostNamed, ListEnd::kCount, separator);
}

// "node1", or under a scheduler "task 2 on node1".
std::string NameOf(const v1::JoinRequest& machine);

// Who has come, who has gone again, and who never came.
std::string DescribeGathering(std::span<const v1::JoinRequest* const> present,
                              const std::map<std::string, v1::JoinRequest>& gone);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ADMISSION_H_
