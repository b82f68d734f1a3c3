#include "launcher/preflight/importing.h"

#include <filesystem>
#include <iostream>
#include <set>

#include "core/model/graph_file.h"
#include "launcher/job_file/graph_model.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/job_file/published_vision.h"
#include "launcher/preflight/hub.h"
#include "launcher/python/content_cache.h"
#include "launcher/python/tokenizing.h"
#include "launcher/run/names.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

std::string DumpForImport(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

// Tells how many classes the targets number, where the data does not name them.
absl::StatusOr<Json> SurveyLabels(const JobData& data) {
  std::set<float> labels;
  for (const std::optional<Dataset>* dataset : {&data.train, &data.eval}) {
    if (!*dataset || (*dataset)->targets->sample_elements() != 1) continue;
    for (int64_t sample = 0; sample < (*dataset)->size(); ++sample) {
      float label = 0;
      LS_TRY((*dataset)->targets->Read(sample, {0, 1}, DType::kF32, &label));
      if (label >= 0 && label < 1 << 24) labels.insert(label);
    }
  }
  return Json{{"largest", labels.empty() ? 0 : static_cast<int64_t>(*labels.rbegin())},
              {"distinct", labels.size()}};
}

// Opens the data, and gives what python/lockstep/pretrained/task.py reads.
absl::StatusOr<Json> DescribeTask(const Job& job, bool trains) {
  DataSpec spec = job.data;
  LetDataUsePython(spec);
  spec.normalize = spec.normalize_targets = std::nullopt;  // They would cost a pass over the data.
  spec.augment.reset();
  InputFiles files;
  LS_TRY_ASSIGN(const JobData data, JobData::Open(spec, job.seed, trains || !spec.eval, files));
  const Dataset& samples = data.train ? *data.train : *data.eval;
  Json inputs = Json::array();
  inputs.push_back({{"name", samples.input_name}, {"shape", SampleOf(samples.inputs->shape())}});
  for (const Field& field : samples.fields)
    inputs.push_back({{"name", field.name}, {"shape", SampleOf(field.column->shape())}});
  Json task = {{"inputs", inputs},
               {"loss", job.loss.type},
               {"target_shape", SampleOf(samples.targets->shape())},
               {"class_names", data.record.class_names},
               {"target_columns", data.record.target_columns}};
  if (job.loss.type == "cross_entropy" && data.record.class_names.empty()) {
    LS_TRY_ASSIGN(task["labels"], SurveyLabels(data));
  }
  return Json::parse(DumpForImport(task));
}

absl::Status AddFilesToKey(const fs::path& folder, std::string_view extension, Hasher& key) {
  std::set<fs::path> files;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(folder, ignored)) {
    if (file.extension() == extension && fs::is_regular_file(file, ignored)) files.insert(file);
  }
  for (const fs::path& file : files) LS_TRY(AddFileToKey(file, key));
  return absl::OkStatus();
}

// Gives the start of an import record: what the folder says of its inputs and labels.
absl::StatusOr<Json> DescribePublished(Python& python, const std::string& folder, uint64_t key) {
  const auto compute = [&]() -> absl::StatusOr<std::shared_ptr<Mapping>> {
    LS_TRY_ASSIGN(const Json described, python.Call("describe", {{"folder", folder}}));
    LS_TRY_ASSIGN(const Fd file,
                  WriteScratchFile([&](ByteSink write) { return write(described.dump()); }));
    return Mapping::Create(file, Mapping::Access::kRead);
  };
  std::string text;
  LS_TRY(WriteCached(key, compute, [&](std::string_view bytes) {
    text += bytes;
    return absl::OkStatus();
  }));
  Json record = Json::parse(text);
  if (!record.contains("processor")) return record;
  absl::StatusOr<Json> images = Invalid("it does not hold an image processor's settings");
  try {
    images = TranslateProcessor(record["processor"]);
  } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): the error above stands.
  }
  if (!images.ok()) {
    return Invalid("preprocessor_config.json: ", images.status().message(),
                   "; remove that file from a copy of the folder, and set the images' size and ",
                   "data.normalize in the job");
  }
  record["images"] = *images;
  return record;
}

}  // namespace

absl::Status ImportPretrained(bool trains, JobFile& file) {
  ModelSpec& spec = file.job.model;
  const std::string source = DescribeFolder(spec.pretrained);
  const std::string place = absl::StrCat(spec.origin, ": cannot import ", source);
  LS_TRY(FetchWholeModel(file));
  if (!Exists(fs::path(spec.pretrained) / "config.json"))
    return Invalid(place, ": it has no config.json; download the model there");
  LS_TRY_ASSIGN(Python python, At(place, StartImporter()));
  LS_TRY_ASSIGN(const std::string code, python.Call<std::string>("identify_code", Json::object()));
  Hasher key;
  key.Add(code);
  LS_TRY(AddFilesToKey(spec.pretrained, ".json", key));
  LS_TRY_ASSIGN(const Json published,
                At(place, DescribePublished(python, spec.pretrained, key.hash())));
  LS_TRY(TakeImportedDefaults(published, file));
  LS_TRY_ASSIGN(const Json task, DescribeTask(file.job, trains));

  LS_TRY(AddFilesToKey(spec.pretrained, ".safetensors", key));
  key.Add(absl::StrCat(task.dump(), file.job.seed));
  const auto convert = [&](const fs::path& target) {
    std::cerr << absl::StrCat("Importing ", source, " through PyTorch\n");
    return At(place, python
                         .Call("import_model", {{"folder", spec.pretrained},
                                                {"published", published},
                                                {"task", task},
                                                {"seed", file.job.seed},
                                                {"target", target.string()}})
                         .status());
  };
  LS_TRY_ASSIGN(const fs::path folder, CachedFolder(key.hash(), convert));
  spec.graph = folder / "graph";
  LS_TRY_ASSIGN(spec.graph_file, ReadGraphFile(spec.graph));
  LS_TRY_ASSIGN(const std::string text, ReadFile(folder / run_file::kImport, GraphFile::kMaxBytes));
  Json record = Json::parse(text);
  record["source"] = source;
  file.import_record = DumpForImport(record);
  if (!spec.weights.empty()) return absl::OkStatus();
  spec.weights = fs::path(spec.graph) / GraphFile::kWeights;
  if (!trains && record.contains("untrained"))
    return Invalid(spec.origin, ": ", record.value("untrained", ""), "; train the model first");
  file.notes_on_graph = record.value("notes", Strings());
  if (record.contains("untrained")) file.notes_on_graph.push_back(record.value("untrained", ""));
  return absl::OkStatus();
}

absl::StatusOr<bool> ImportSuitsData(JobFile file) {
  LS_TRY(TakeGraphDefaults(file));
  Json record = Json::parse(file.import_record);
  if (record["source"] != DescribeFolder(file.job.model.pretrained)) return false;
  LS_TRY_ASSIGN(Json task, DescribeTask(file.job, /*trains=*/true));
  // The weights keep their number of classes, whichever of them this data has.
  if (!file.job.data.refits && task.contains("labels")) task["labels"] = record["task"]["labels"];
  return task == record["task"];
}

}  // namespace lockstep
