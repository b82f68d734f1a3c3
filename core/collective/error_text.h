// Passes an error from rank to rank, with its fault's kind and ranks. Plugins each have a copy of
// this folder, so it cannot use protobuf's generated code.

#ifndef LOCKSTEP_CORE_COLLECTIVE_ERROR_TEXT_H_
#define LOCKSTEP_CORE_COLLECTIVE_ERROR_TEXT_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace lockstep {

std::string ErrorAsText(const absl::Status& error);
absl::Status ErrorFromText(std::string_view text);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_ERROR_TEXT_H_
