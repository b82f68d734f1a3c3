// Jobs whose model is a folder from lockstep.from_torch, and the copy that their runs keep.

#include <deque>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/model/graph_file.h"
#include "tests/models/pretrained.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class GraphJobs : public Pretrained {
 protected:
  GraphJobs() {
    SetVariable("LOCKSTEP_PYTHON", "/no/such/python");
    Export("mlp", "exported");
    const Array inputs = Array::Normal({16, 4}, random_);
    WriteJob(inputs, Array::Below({16}, 3, random_), R"(
model: {graph: exported}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 8, steps: 4}
)");
  }

  void Export(const std::string& fixture, const fs::path& folder) const {
    fs::create_directories(folder);
    for (const char* name : {GraphFile::kName, GraphFile::kWeights, GraphFile::kReference})
      WriteText(folder / name, ReadText(start_folder_ / "tests/models/graphs" / fixture / name));
  }

  // The graph stays valid, and its weights still fit.
  static void ChangeDropout(const std::string& path) {
    const std::string text = ReadText(path);
    const std::string changed = absl::StrReplaceAll(text, {{R"("p": 0.5)", R"("p": 0.1)"}});
    ASSERT_NE(changed, text);
    WriteText(path, WithGraphChecksum(changed));
  }

  // Trains on two machines, whose current folders are "a" and "b". Gives the first failure.
  Result TrainOnMachines(const std::string& arguments) const {
    const Process coordinator(
        {"bash", "-c", "exec \"$0\" coordinator --listen 127.0.0.1:0 >&2", Command("").front()});
    WaitUntil([&] { return coordinator.ErrorsSoFar().ends_with('\n'); });
    const Strings words = absl::StrSplit(coordinator.ErrorsSoFar(), absl::ByAnyChar(" \n"));
    std::deque<Process> machines;
    for (const std::string name : {"a", "b"}) {
      Strings command =
          Command(absl::StrCat("train -n 1 --nodes 2 --coordinator ", words.at(2), " ", arguments));
      command.insert(command.begin(), {"env", "-C", name, "LOCKSTEP_HOST_NAME=" + name});
      machines.emplace_back(command);
    }
    // If one is refused, the other would wait for a third.
    WaitUntil([&] { return !IsAlive(machines[0].pid()) || !IsAlive(machines[1].pid()); });
    const int first = IsAlive(machines[0].pid()) ? 1 : 0;
    const Result result = machines[first].Wait();
    return result.code == 0 ? machines[1 - first].Wait() : result;
  }

  std::mt19937_64 random_ = SeededRandom();
};

TEST_F(GraphJobs, CheckRepeatsTheReferenceBatchOfAFolderOrAJob) {
  EXPECT_TRUE(Mentions(Succeed("check exported"), {"[N, 4] float32", "[N, 3]", "63, of which 63"}));
  EXPECT_EQ(Json::parse(Succeed("check exported --json"))["output"], Json({3}));
  EXPECT_THAT(Succeed("check job.yaml -n 1"), HasSubstr("gives PyTorch's outputs and gradients"));
  std::string weights = ReadText("exported/model.safetensors");
  weights[weights.size() - 2] ^= 0x40;
  WriteText("exported/model.safetensors", weights);
  for (const char* command : {"check exported", "check job.yaml -n 1", "train job.yaml -n 1"})
    ExpectRefusal(command, {"PyTorch"});
  EXPECT_FALSE(fs::exists("runs"));
}

TEST_F(GraphJobs, KeysThatDoNotGoWithAGraphAreRefused) {
  for (const std::string key : {"type=gpt2", "pretrained=exported", "layers=[]", "config={}"})
    ExpectRefusal("check job.yaml --set model." + key, {"does not go with a 'graph'"});
  ExpectRefusal("check job.yaml --set model.lora={}", {"LoRA is not implemented"});
  ExpectRefusal("check job.yaml --set model.graph=absent", {"absent does not exist"});
  ExpectRefusal("check job.yaml --set model.graph=exported/graph.json", {"names a folder"});
  ExpectRefusal("check job.yaml --set model.graph=null --set model.type=imported",
                {"'pretrained'"});
}

TEST_F(GraphJobs, ARunOutlivesItsExportedFolder) {
  const std::string frozen = "--set model.freeze=0.weight";
  const Arrays whole = Train(2, frozen + " --set train.steps=8");
  const Arrays first = ParseArrays(ReadText("exported/model.safetensors"));
  EXPECT_TRUE(Close(whole.at("0.weight"), first.at("0.weight"), 0));
  Train(2, frozen);
  const std::string predictions = Succeed("predict run --inputs x.npy");
  const std::string evaluation = Succeed("eval run -n 1");

  Export("mixed", "exported");
  EXPECT_EQ(Succeed("predict run --inputs x.npy"), predictions);
  EXPECT_EQ(Succeed("eval job.yaml -n 1 --weights run/model.safetensors"), evaluation);
  ExpectRefusal("train job.yaml -n 2 --output run --resume " + frozen,
                {"another graph", "`lockstep train run --resume`"});
  Succeed("train run -n 2 --resume --set train.steps=6");

  fs::remove_all("exported");
  Succeed("train job.yaml -n 2 --output run --resume --set train.steps=8 " + frozen);
  EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")), whole, 0));
  Succeed("train job.yaml -n 1 --output next --set model.weights=run/model.safetensors");
  Succeed("train job.yaml -n 1 --output same --set model.graph=run");
  EXPECT_TRUE(ReadText("same/model.safetensors") == ReadText("next/model.safetensors"));
  Succeed("export run");
  EXPECT_TRUE(Close(ParseArrays(ReadText("run/state_dict.safetensors")), whole, 0));
}

TEST_F(GraphJobs, ADamagedCopyIsRestoredAndOverwritingReplacesIt) {
  Train(1);
  const std::string graph = ReadText("exported/graph.json");
  WriteText("run/graph.json", absl::StrReplaceAll(graph, {{"0.5", "0.4"}}));
  EXPECT_THAT(Lockstep("export run").err,
              HasSubstr("graph.json was damaged, and has been restored"));
  EXPECT_EQ(ReadText("run/graph.json"), graph);
  ChangeDropout("exported/graph.json");
  Succeed("train run -n 1 --overwrite");
  EXPECT_EQ(ReadText("run/graph.json"), ReadText("exported/graph.json"));
  EXPECT_FALSE(fs::exists("run/state_dict.safetensors"));
  WriteClassifier(8);
  Train(1);
  EXPECT_FALSE(fs::exists("run/graph.json"));
}

TEST_F(GraphJobs, MachinesMustHaveOneGraphAndEachKeepsIt) {
  for (const fs::path machine : {"a", "b"}) {
    Export("mlp", machine / "exported");
    for (const char* file : {"job.yaml", "x.npy", "y.npy"}) fs::copy(file, machine);
  }
  const Result result = TrainOnMachines("job.yaml");
  EXPECT_EQ(result.code, 0) << result.err;
  for (const std::string machine : {"a", "b"})
    EXPECT_EQ(ReadText(machine + "/runs/job/graph.json"), ReadText("exported/graph.json"));
  ChangeDropout("b/exported/graph.json");
  EXPECT_THAT(TrainOnMachines("job.yaml --output other").err, HasSubstr("the model's graph"));
  EXPECT_FALSE(fs::exists("a/other/model.safetensors"));
}

TEST_F(GraphJobs, PredictFindsInputsByNameAndAgreesWithEval) {
  Export("mixed", "exported");
  const Array targets = Array::Below({10}, 3, random_);
  Array mask = Array::Below({10, 5}, 2, random_);
  for (int64_t row = 0; row < 10; ++row) mask.at({row, 0}) = 1;
  fs::create_directory("new");
  WriteNpy("new/image.npy", Array::Normal({10, 2, 4, 4}, random_));
  WriteNpy("new/ids.npy", Array::Below({10, 5}, 3, random_), DType::kI64);
  WriteNpy("new/mask.npy", mask, DType::kI32);
  WriteNpy("y.npy", targets);
  const std::string source =
      "{format: npy, targets: y.npy, "
      "inputs: {mask: new/mask.npy, image: new/image.npy, ids: new/ids.npy}}";
  WriteText("named.yaml",
            absl::StrCat("extends: job.yaml\ndata: {train: ", source, ", eval: ", source, "}"));
  Succeed("train named.yaml -n 2 --output run");
  Succeed("predict run --inputs new --output rows.jsonl");
  const Strings rows = absl::StrSplit(ReadText("rows.jsonl"), '\n', absl::SkipEmpty());
  ASSERT_EQ(rows.size(), 10);
  double loss = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Json row = Json::parse(rows[i]);
    loss -= std::log(row.at(absl::StrCat("probability_", targets.values[i])).get<double>()) / 10;
  }
  EXPECT_NEAR(loss, Field("eval", "loss").back(), 1e-4);
  WriteNpy("new/ids.npy", Array::Filled({10, 5}, 3), DType::kI64);
  ExpectRefusal("predict run --inputs new", {"ids.npy"});

  Succeed("export run --output copy.safetensors");
  const Arrays exported = ParseArrays(ReadText("copy.safetensors"));
  EXPECT_TRUE(Close(exported.at("head.weight"), exported.at("tokens.weight"), 0));
  ExpectRefusal("export run --output run/model.safetensors", {"choose another --output"});
  EXPECT_THAT(Lockstep("export run --output exported/model.safetensors").err,
              HasSubstr("no export wrote"));
}

TEST_F(GraphJobs, APretrainedModelWithoutAFamilyIsLeftToTheImporter) {
  for (const char* changes : {R"({"architecture": "resnet18d"})", R"({"global_pool": "max"})",
                              R"({"model_args": {"output_stride": 8}})",
                              R"({"architecture": null, "model_type": "vit"})"}) {
    Use("resnet18");
    EditConfig(Json::parse(changes));
    ExpectRefusal("check job.yaml -n 1", {"cannot import", "/no/such/python"});
  }
  ExpectRefusal("check job.yaml --set model.config.hidden_size=8", {"an imported model"});
}

}  // namespace
}  // namespace lockstep::test
