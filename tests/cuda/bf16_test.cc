// Whole models in bf16 on a GPU.

#include "core/graph/lower.h"
#include "core/train/job_plan.h"
#include "launcher/job_file/job_file.h"
#include "launcher/job_file/overlay.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class Bf16Model : public Scenario, public testing::WithParamInterface<std::string> {
 protected:
  static constexpr int kBlocks = 2;

  void SetUp() override {
    if (DeviceUnderTest() == "cpu") GTEST_SKIP() << "this needs a GPU";
    const std::map<std::string, std::string> configs = {
        {"gpt2",
         absl::StrCat("vocab_size: 11, n_positions: 8, n_embd: 16, n_head: 2, n_layer: ", kBlocks)},
        {"llama",
         absl::StrCat("vocab_size: 11, hidden_size: 16, intermediate_size: 24, "
                      "num_attention_heads: 2, num_key_value_heads: 1, num_hidden_layers: ",
                      kBlocks)},
        {"resnet", "depth: 18, width: 8, num_classes: 3, zero_init_residual: true"}};
    auto random = SeededRandom();
    const bool takes_images = GetParam() == "resnet";
    const Array inputs =
        takes_images ? Array::Normal({16, 3, 16, 16}, random) : Array::Below({16, 8}, 11, random);
    // Batch norm over so few values magnifies each rounding, and AdamW would magnify it again.
    const char* optimizer = takes_images ? "{type: sgd, lr: 0.03}" : "{type: adamw, lr: 0.01}";
    WriteJob(inputs, takes_images ? Array::Below({16}, 3, random) : inputs,
             absl::StrCat("\nmodel: {type: ", GetParam(), ", config: {", configs.at(GetParam()),
                          "}}\noptimizer: ", optimizer, R"(
loss: {type: cross_entropy}
train: {batch_size: 16, steps: 6, precision: bf16}
device: )",
                          DeviceUnderTest()));
  }
};

TEST_P(Bf16Model, FollowsTheCpusLosses) {
  // cuDNN's attention draws other masks than the CPU's.
  const std::string job = GetParam() == "gpt2" ? "--set model.config.attn_pdrop=0" : "";
  Train(1, job + " --device cpu --set cluster.threads=1");
  const std::vector<double> expected = Field("step", "loss");
  EXPECT_LT(expected.back(), expected.front() - 0.15);
  Train(1, job);
  const double tolerance = GetParam() == "resnet" ? 0.06 : 0.005;
  EXPECT_THAT(Field("step", "loss"), Pointwise(DoubleNear(tolerance), expected));
  EXPECT_THAT(Faults(), ElementsAre());
}

TEST_P(Bf16Model, HasTheSameBitsOnOneRankAndOnTwo) {
  const std::string job =
      "--set train.reproducible=true --set train.micro_batch_size=4 --set train.steps=3";
  const Arrays expected = Train(1, job);
  EXPECT_TRUE(Close(Train(2, job), expected, 0));
  EXPECT_THAT(Faults(), ElementsAre());
}

const auto kNameOfFamily = [](const auto& info) { return info.param; };
INSTANTIATE_TEST_SUITE_P(Family, Bf16Model, testing::Values("gpt2", "llama", "resnet"),
                         kNameOfFamily);

using Bf16Transformer = Bf16Model;

TEST_P(Bf16Transformer, CastsOnlyWeightsAndTheResidualStreamsGradient) {
  const JobFile file = Must(ReadJobFile(Builtins(), Must(LoadJobTree("job.yaml", {}))));
  InputFiles files;
  const auto plan = Must(JobPlan::Create(Builtins(), file.job, {}, files));
  const Graph graph = Lower(Must(plan->BuildGraph(16, Mode::kTraining, 1)), DeviceUnderTest());
  int weights = 0;
  Strings others;  // The ops that give the other values that are cast.
  for (const int index : graph.LiveNodes()) {
    const Node& node = graph.nodes()[index];
    if (node.op != "cast") continue;
    EXPECT_EQ(graph.spec(node.outputs[0]).dtype, DType::kBF16);
    const int producer = graph.value(node.inputs[0]).producer;
    if (producer < 0) {
      ++weights;
    } else {
      EXPECT_TRUE(graph.nodes()[producer].is_backward);
      others.push_back(graph.nodes()[producer].op);
    }
  }
  EXPECT_EQ(weights, (GetParam() == "gpt2" ? 4 : 7) * kBlocks + 1);
  EXPECT_THAT(others, testing::Each(testing::AnyOf("add", "layer_norm_grad", "rms_norm_grad")));
  EXPECT_LE(std::ssize(others), 2 * kBlocks);
}

INSTANTIATE_TEST_SUITE_P(Family, Bf16Transformer, testing::Values("gpt2", "llama"), kNameOfFamily);

}  // namespace
}  // namespace lockstep::test
