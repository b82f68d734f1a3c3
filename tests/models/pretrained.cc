#include "tests/models/pretrained.h"

#include "core/infer/predictor.h"
#include "launcher/job_file/overlay.h"

namespace lockstep::test {

namespace fs = std::filesystem;

Arrays Pretrained::Use(const std::string& name) const {
  const fs::path fixture = start_folder_ / "tests/models/fixtures" / name;
  fs::remove_all("source");
  fs::create_directory("source");
  for (const fs::path& file : fs::directory_iterator(fixture)) {
    WriteText("source" / file.filename(), ReadText(file));
  }
  Arrays expected = ParseArrays(ReadText(fixture.string() + ".safetensors"));
  // PyTorch's ResNets were given these inputs as they are.
  const std::string scale = name.starts_with("resnet") ? "\n  normalize: {mean: 0, std: 1}" : "";
  WriteJob(expected["inputs"], expected["targets"], scale + R"(
  shuffle: false
model: {pretrained: source}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.02}
train: {batch_size: 8, micro_batch_size: 4, steps: 3}
device: )" + DeviceUnderTest());
  return expected;
}

void Pretrained::EditConfig(const Json& changes) {
  Json config = Json::parse(ReadText("source/config.json"));
  config.merge_patch(changes);
  WriteText("source/config.json", config.dump());
}

absl::StatusOr<JobFile> Pretrained::Load(const Strings& settings, const std::string& path) {
  LS_TRY_ASSIGN(YamlNode tree, LoadJobTree(path, settings));
  return ReadJobFile(Builtins(), std::move(tree));
}

Array Pretrained::Logits(const Job& job, const Array& inputs) {
  const Shape sample = SampleOf(inputs.shape);
  const auto predictor = Must(Predictor::Create(Builtins(), job, {DeviceUnderTest(), 1, sample}));
  const std::string bytes = inputs.ToBytes(predictor->model().input_rule.dtype);
  const Predictor::Output output = Must(predictor->Run(Batched(2, sample), bytes.data()));
  return {output.shape, {output.values.begin(), output.values.end()}};
}

std::string Pretrained::Succeed(const std::string& arguments) const {
  const Result result = Lockstep(arguments);
  if (result.code != 0) throw std::runtime_error(arguments + " failed: " + result.err);
  return result.out;
}

}  // namespace lockstep::test
