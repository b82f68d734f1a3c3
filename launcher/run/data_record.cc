#include "launcher/run/data_record.h"

#include "launcher/run/names.h"

namespace lockstep {

absl::Status WriteDataRecord(const JobPlan& plan, const std::filesystem::path& folder) {
  const std::string path = folder / run_file::kData;
  const std::string draft = absl::StrCat(path, kUnfinished);
  LS_TRY(WriteFileDurably(draft, FormatDataRecord(plan.data().record)));
  return PublishFile(draft, path);
}

}  // namespace lockstep
