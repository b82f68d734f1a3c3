#include "tests/models/adapters.h"

#include "absl/strings/str_replace.h"

namespace lockstep::test {

Arrays Adapters::UseAdapter(const std::string& name) {
  Arrays model = Use(name.substr(0, name.find('_')));
  inputs_ = model["inputs"];
  const std::filesystem::path fixture = start_folder_ / "tests/models/adapters" / name;
  std::filesystem::create_directory("peft");
  for (const std::string file : {"adapter_config.json", "adapter_model.safetensors"})
    WriteText("peft/" + file, ReadText(fixture / file));
  WriteText("job.yaml",
            absl::StrReplaceAll(ReadText("job.yaml"), {{"source}", "source, adapter: peft}"}}));
  Arrays expected = ParseArrays(ReadText(fixture.string() + ".safetensors"));
  expected.merge(model);
  return expected;
}

void Adapters::EditAdapterConfig(const Json& changes) {
  Json config = Json::parse(ReadText("peft/adapter_config.json"));
  config.merge_patch(changes);
  WriteText("peft/adapter_config.json", config.dump());
}

}  // namespace lockstep::test
