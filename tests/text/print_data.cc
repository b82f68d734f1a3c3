// Opens the data of the job file that it is given, and prints it as JSON.

#include <iostream>

#include "core/data/open/job_data.h"
#include "launcher/job_file/data_section.h"
#include "launcher/job_file/overlay.h"
#include "launcher/python/tokenizing.h"

namespace lockstep {
namespace {

absl::StatusOr<std::vector<Floats>> ReadRows(const Column& column) {
  std::vector<Floats> rows;
  std::vector<float> row(column.sample_elements());
  for (int64_t sample = 0; sample < column.shape().front(); ++sample) {
    LS_TRY(column.Read(sample, {0, std::ssize(row)}, DType::kF32, row.data()));
    rows.emplace_back(row.begin(), row.end());
  }
  return rows;
}

absl::Status PrintData(const std::string& path, const Strings& settings) {
  LS_TRY_ASSIGN(YamlNode tree, LoadJobTree(path, settings));
  LS_TRY_ASSIGN(const Section root, Section::Of(tree, std::string(kRootTitle)));
  DataSpec spec;
  LS_TRY(ReadData(root, spec));
  LetDataUsePython(spec);
  InputFiles files;
  LS_TRY_ASSIGN(const JobData data, JobData::Open(spec, /*seed=*/0, /*trains=*/true, files));
  nlohmann::json printed = {{"notes", data.notes},
                            {"classes", data.record.class_names},
                            {"features", data.record.FeatureNames()},
                            {"fingerprints", data.Fingerprints()}};
  for (const auto& [key, dataset] : {std::pair{"train", data.train}, {"eval", data.eval}}) {
    if (!dataset) continue;
    const std::string name = dataset->input_name.empty() ? "inputs" : dataset->input_name;
    LS_TRY_ASSIGN(printed[key][name], ReadRows(*dataset->inputs));
    LS_TRY_ASSIGN(printed[key]["targets"], ReadRows(*dataset->targets));
    for (const Field& field : dataset->fields) {
      LS_TRY_ASSIGN(printed[key][field.name], ReadRows(*field.column));
    }
  }
  std::cout << printed << "\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

// The arguments are a job file, and then any settings as --set takes them.
int main(int count, char** arguments) {
  if (count < 2) return 2;
  const absl::Status status = lockstep::PrintData(arguments[1], {arguments + 2, arguments + count});
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 2;
}
