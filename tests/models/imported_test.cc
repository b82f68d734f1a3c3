// Imported models, from the graph files that tools/measure/graph_fixtures.py wrote.

#include "absl/strings/str_replace.h"
#include "core/infer/reference_batch.h"
#include "core/model/model.h"
#include "tests/support/graph_runner.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class Imported : public Scenario {
 protected:
  std::string Folder(const std::string& name) const {
    return start_folder_ / "tests/models/graphs" / name;
  }
  std::string TextOf(const std::string& name) const {
    return ReadText(Folder(name) + "/graph.json");
  }
  absl::Status CheckText(const std::string& name, const std::string& text) const {
    LS_TRY_ASSIGN(const auto file, ParseGraphFile(WithGraphChecksum(text)));
    return CheckReferenceBatch(Builtins(), *file, Folder(name), *device_);
  }

  // The model `mixed` draws random numbers, and has batch norm.
  void WriteMixedJob() const {
    std::filesystem::copy(Folder("mixed"), "mixed");
    std::mt19937_64 random = SeededRandom();
    Array mask = Array::Filled({24, 5}, 1);
    for (int64_t i = 0; i < 24 * 5; ++i) mask.values[i] = i % 5 <= i / 5 % 5 ? 1 : 0;
    WriteNpy("image.npy", Array::Normal({24, 2, 4, 4}, random));
    WriteNpy("ids.npy", Array::Below({24, 5}, 3, random), DType::kI64);
    WriteNpy("mask.npy", mask, DType::kI32);
    WriteNpy("y.npy", Array::Below({24}, 3, random), DType::kI64);
    WriteText("job.yaml", R"(
data:
  train: {format: npy, inputs: {mask: mask.npy, image: image.npy, ids: ids.npy}, targets: y.npy}
  eval: {split: 0.25}
model: {graph: mixed}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.01, weight_decay: 0.1}
train: {batch_size: 6, steps: 4}
)");
  }

  const std::unique_ptr<Device> device_ = OpenDeviceUnderTest();
};

TEST_F(Imported, EveryOpMatchesPyTorch) {
  for (const char* name : {"mlp", "mixed"}) EXPECT_OK(CheckText(name, TextOf(name))) << name;
}

TEST_F(Imported, TheReferenceBatchShowsAnotherOutputOrGradient) {
  const auto with = [&](std::string_view old_text, std::string_view new_text) {
    return CheckText("mlp", absl::StrReplaceAll(TextOf("mlp"), {{old_text, new_text}}));
  };
  EXPECT_TRUE(FailsWith(with("relu", "gelu"), {"output in evaluation differs from PyTorch's"}));
  EXPECT_TRUE(
      FailsWith(with(R"("dropout", "inputs": [12], "attrs": {"p": 0.5, "per_sample": true})",
                     R"("map", "inputs": [12], "attrs": {"function": "detach"})"),
                {"the gradient of 0.weight differs"}));
}

TEST_F(Imported, AnyDamageIsRefused) {
  const std::string text = TextOf("mlp");
  for (size_t at = 0; at + 1 < text.size(); ++at) {
    std::string flipped = text;
    flipped[at] = static_cast<char>(flipped[at] ^ 1 << at % 8);
    EXPECT_FALSE(ParseGraphFile(flipped).ok()) << at;
    EXPECT_TRUE(FailsWith(ParseGraphFile(text.substr(0, at)).status(), {"damaged"})) << at;
  }
  EXPECT_OK(ParseGraphFile(absl::StrReplaceAll(text, {{"\n", "\r\n"}})).status());
  const std::string later = absl::StrReplaceAll(text, {{"\"version\": 1", "\"version\": 2"}});
  EXPECT_TRUE(FailsWith(ParseGraphFile(WithGraphChecksum(later)).status(), {"upgrade Lockstep"}));
}

// The checksum is made to fit, so these reach the lowering and the kernels.
TEST_F(Imported, ChangedGraphsRunOrAreRefused) {
  const auto original = nlohmann::ordered_json::parse(TextOf("mixed"));
  const Json leaves = Json(original).flatten();
  std::vector<std::string> places;
  for (const auto& [place, value] : leaves.items()) {
    if (!value.is_null() && !place.ends_with("module")) places.push_back(place);
  }
  std::mt19937_64 random = SeededRandom();
  const auto is_small = [](const Value& value) { return value.spec.elements() < 100'000; };
  int built = 0;
  int refused = 0;
  for (int trial = 0; trial < (IsLongRun() ? 30'000 : 300); ++trial) {
    auto changed = original;
    const std::string& place = places[random() % places.size()];
    auto& value = changed[Json::json_pointer(place)];
    if (value.is_number_integer()) {
      const int64_t old = value;
      const Ints choices = {old + 1, old - 1, 2 * old, 0, 1, old / 2, INT32_MAX, int64_t{1} << 40};
      value = choices[random() % choices.size()];
    } else if (value.is_boolean()) {
      value = !value.get<bool>();
    } else {
      // The value comes from another place with the same key.
      const std::string key = place.substr(place.rfind('/'));
      size_t other = random() % places.size();
      while (!places[other].ends_with(key)) other = (other + 1) % places.size();
      value = leaves[places[other]];
    }
    SCOPED_TRACE(place + " = " + value.dump());
    const auto file = ParseGraphFile(WithGraphChecksum(changed.dump()));
    bool can_run = file.ok();
    for (const Mode mode : {Mode::kTraining, Mode::kEvaluation}) {
      if (!can_run) break;
      const auto model = BuildForward(Builtins(), {.graph_file = *file},
                                      Batched(2, (*file)->inputs.front().spec.shape), {}, mode);
      can_run = model.ok() && std::ranges::all_of(model->graph.values(), is_small);
    }
    ++(can_run ? built : refused);
    if (!can_run) continue;
    const absl::Status status = CheckReferenceBatch(Builtins(), **file, Folder("mixed"), *device_);
    EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
  }
  EXPECT_GT(built, 10);
  EXPECT_GT(refused, 10);
}

TEST_F(Imported, RanksShardsAndRecomputationChangeNothing) {
  WriteMixedJob();
  const Arrays alone = Train(1);
  EXPECT_TRUE(Close(Train(3), alone, 1e-5));
  EXPECT_TRUE(Close(Train(1, "--set train.recompute=true"), alone, 0));
  EXPECT_TRUE(Close(Train(2, "--set train.precision=bf16"), alone, 0.02));
  const std::string reproducible = "--set train.reproducible=true --set train.micro_batch_size=2";
  EXPECT_TRUE(Close(Train(3, reproducible), Train(1, reproducible), 0));
  const std::string narrow = reproducible + " --set train.precision=bf16";
  EXPECT_TRUE(Close(Train(3, narrow + " --set train.shard=true"), Train(1, narrow), 0));

  const Arrays first = ParseArrays(ReadText("mixed/model.safetensors"));
  for (const auto& [name, values] : first) {
    const bool stays = name == "unused" || name == "positions.weight";
    EXPECT_EQ(alone.at(name).values == values.values, stays) << name;
  }
}

TEST_F(Imported, InputsGoByNameAndNotByOrder) {
  WriteMixedJob();
  WriteText("job.yaml",
            absl::StrReplaceAll(ReadText("job.yaml"), {{"mask: mask.npy, image: image.npy",
                                                        "image: image.npy, mask: mask.npy"}}));
  Train(1);
  WriteText("again.yaml",
            absl::StrReplaceAll(ReadText("job.yaml"), {{"image: image.npy, mask: mask.npy",
                                                        "mask: mask.npy, image: image.npy"},
                                                       {"graph: mixed", "graph: run"}}));
  const Result again = Lockstep("eval again.yaml --json --set seed=3");
  ASSERT_EQ(again.code, 0) << again.err;
  EXPECT_NEAR(Json::parse(again.out)["loss"].get<double>(), Field("eval", "loss").back(), 1e-6);

  WriteNpy("x.npy", Array::Filled({24, 4}, 1));
  std::filesystem::copy(Folder("mlp"), "mlp");
  WriteText("job.yaml", absl::StrReplaceAll(ReadText("job.yaml"),
                                            {{"image: image.npy, mask: mask.npy, ids: ids.npy",
                                              "extra: x.npy, input: x.npy"},
                                             {"graph: mixed", "graph: mlp"}}));
  ExpectRefusal("check job.yaml", {"takes input but the data gives extra, input"});
}

TEST_F(Imported, DataThatTheGraphCannotTakeIsRefused) {
  WriteMixedJob();
  WriteNpy("mask.npy", Array::Filled({24, 5}, 2), DType::kI32);
  ExpectRefusal("check job.yaml", {"mask.npy", "'mask' takes 0 or 1"});
  WriteNpy("mask.npy", Array::Filled({24, 6}, 1), DType::kI32);
  ExpectRefusal("check job.yaml", {"'mask' is [N, 5]", "mask.npy", "[N, 6]"});
  WriteNpy("mask.npy", Array::Filled({24, 5}, 1), DType::kI32);
  WriteNpy("ids.npy", Array::Filled({24, 5}, 3), DType::kI32);
  ExpectRefusal("check job.yaml", {"ids.npy", "from 0 to 2"});
  WriteText("job.yaml", absl::StrReplaceAll(ReadText("job.yaml"), {{"ids: ", "words: "}}));
  ExpectRefusal("check job.yaml", {"takes image, ids, mask", "gives mask, image, words"});
}

}  // namespace
}  // namespace lockstep::test
