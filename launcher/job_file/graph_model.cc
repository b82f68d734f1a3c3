#include "launcher/job_file/graph_model.h"

#include "core/model/graph_file.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/job_file/published_vision.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

void SetDefaultChannels(int64_t channels, JobFile& file) {
  const auto gives_channels = [&](const char* source) {
    return file.resolved.Find("data")->Find(source)->Find("channels") != nullptr;
  };
  if ((channels != 1 && channels != 3) || gives_channels("train")) return;
  DataSpec& data = file.job.data;
  data.train.image.channels = channels;
  if (data.eval && !gives_channels("eval")) data.eval->image.channels = channels;
}

}  // namespace

absl::Status TakeImportedDefaults(const nlohmann::json& record, JobFile& file) {
  DataSpec& data = file.job.data;
  const std::string source = DescribeFolder(file.job.model.pretrained);
  try {
    if (record.contains("images")) LS_TRY(TakeImageDefaults(record["images"], source, data));
    if (data.image_size.empty()) data.image_size = record.value("image_size", Ints());
    data.label_names = record.value("label_names", Strings());
    SetDefaultChannels(record.value("channels", int64_t{3}), file);
  } catch (const nlohmann::json::exception&) {
    return Invalid(file.job.model.origin, ": the settings of ", source, " are malformed");
  }
  return absl::OkStatus();
}

absl::Status TakeGraphDefaults(JobFile& file) {
  if (!file.import_record.empty()) {
    LS_TRY(TakeImportedDefaults(
        nlohmann::json::parse(file.import_record, nullptr, /*allow_exceptions=*/false), file));
  }
  DataSpec& data = file.job.data;
  const std::vector<GraphFile::Input>& inputs = file.job.model.graph_file->inputs;
  if (const Shape& first = inputs.front().spec.shape; first.size() == 3) {
    data.image_size = {first[1], first[2]};
    SetDefaultChannels(first[0], file);
  }
  const auto ids = std::ranges::find(inputs, "input_ids", &GraphFile::Input::name);
  const TensorSpec& tokens = (ids != inputs.end() ? *ids : inputs.front()).spec;
  if (tokens.shape.size() == 1 && !IsFloating(tokens.dtype))
    data.default_sequence_length = tokens.shape.front();
  return absl::OkStatus();
}

absl::Status ShareGraph(JobFile& file, InputFiles& files) {
  ModelSpec& spec = file.job.model;
  if (spec.graph.empty() && !IsImported(spec)) return absl::OkStatus();
  std::string text = spec.graph_file ? spec.graph_file->text : "";
  for (const auto& [name, part] : {std::pair{"the graph", &text},
                                   {"the graph's folder", &spec.graph},
                                   {"the graph's first weights", &spec.weights},
                                   {"the import record", &file.import_record}}) {
    const std::string& own = *part;
    LS_TRY_ASSIGN(const auto shared,
                  files.Derive(name, [&](ByteSink write) { return write(own); }));
    *part = shared->bytes();
  }
  if (spec.graph_file) return absl::OkStatus();
  LS_TRY_ASSIGN(spec.graph_file, ParseGraphFile(std::move(text)));
  return TakeGraphDefaults(file);
}

}  // namespace lockstep
