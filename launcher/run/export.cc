#include "launcher/run/export.h"

namespace lockstep {

absl::Status ExportModel(const JobPlan&, const std::filesystem::path&) { return absl::OkStatus(); }
absl::Status RemoveExport(const std::filesystem::path&) { return absl::OkStatus(); }

}  // namespace lockstep
