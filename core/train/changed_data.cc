#include "core/train/changed_data.h"

#include <string>
#include <vector>

#include "core/base/fault.h"
#include "core/base/text.h"

namespace lockstep {

absl::Status ShareChangedData(Rendezvous& rendezvous, const absl::Status& own) {
  LS_TRY_ASSIGN(const auto found,
                rendezvous.Exchange("changed data", std::string(own.message()), kSetupTimeout));
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(found); ++rank) {
    if (!found[rank].empty()) ranks.push_back(rank);
  }
  CHECK(!ranks.empty());
  const int first = ranks.front();
  return AsFault(fault::kChangedData,
                 absl::DataLossError(absl::StrCat("on rank ", first, ", ", found[first])), ranks);
}

bool IsChangedData(const absl::Status& error) { return FaultKindOf(error) == fault::kChangedData; }

}  // namespace lockstep
