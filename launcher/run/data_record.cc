#include "launcher/run/data_record.h"

namespace lockstep {

absl::Status WriteDataRecord(const JobPlan&, const std::filesystem::path&) {
  return absl::OkStatus();
}

}  // namespace lockstep
