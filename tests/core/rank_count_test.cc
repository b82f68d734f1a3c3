// A property of all jobs: the number of ranks changes only the rounding.

#include <set>

#include "core/model/layer.h"
#include "tests/core/training.h"

namespace lockstep::test {
namespace {

using Layers = std::vector<LayerSpec>;

class RankCount : public Training {
 protected:
  int64_t Between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  bool Coin() { return Between(0, 1) == 1; }

  // Deals out `choices` in turn from a random start, so that a few jobs use them all.
  void Append(const std::string& deck, const std::vector<Layers>& choices, int count = 1) {
    size_t& next = next_choice_.try_emplace(deck, random_() % 100).first->second;
    for (int i = 0; i < count; ++i) {
      for (const LayerSpec& layer : choices[next++ % choices.size()])
        job_.model.layers.push_back(layer);
      AppendActivation();
    }
  }

  void AppendActivation() {
    const std::vector<LayerSpec> choices = {{"relu"}, {"gelu"},    {"silu"},
                                            {"tanh"}, {"sigmoid"}, {"dropout", {{"p", 0.2}}}};
    job_.model.layers.push_back(choices[random_() % choices.size()]);
  }

  // A large eps keeps a small group from magnifying the rounding.
  LayerSpec Norm(const char* type) {
    return {type, {{"eps", 0.05}, {"affine", Coin()}, {"track_running_stats", Coin()}}};
  }

  // Joins the previous layer's output with a function of it.
  static LayerSpec Joined(const char* join, const char* other) {
    return {"repeat", {{"count", 1}},
            "",       {},
            "",       {{other, {}, "other"}, {join, {}, "", {"input", "other"}}}};
  }

  Array DrawImageLayers(int64_t samples) {
    job_.model.layers = {{"conv2d", {{"out_channels", Between(2, 5)}, {"kernel_size", 3}}}};
    Append("image", {{Norm("batch_norm2d")}, {Joined("concat", "tanh"), Norm("batch_norm2d")}});
    Append("pool", {{{"max_pool2d", {{"kernel_size", 2}}}, {"flatten"}},
                    {{"avg_pool2d", {{"kernel_size", 2}}}, {"flatten"}},
                    {{"permute", {{"dims", Ints{0, 2, 3, 1}}}}, {"flatten"}},
                    {{"global_avg_pool2d"}}});
    return Array::Normal({samples, 2, 6, 6}, random_);
  }

  Array DrawSequenceLayers(int64_t samples) {
    job_.model.layers = {{"embedding", {{"num_embeddings", 7}, {"embedding_dim", 4}}}};
    Append("sequence",
           {{{"position_embedding"}},
            {{"attention", {{"num_heads", 2}, {"is_causal", Coin()}, {"dropout", 0.2}}}},
            {{"rms_norm"}},
            {Norm("batch_norm1d")}},
           2);
    Append("end", {{{"mean", {{"dim", 1}}}}, {{"reshape", {{"shape", Ints{-1}}}}}});
    return Array::Below({samples, 3}, 7, random_);
  }

  void DrawJob(int index) {
    const int64_t batch_size = Between(4, 12);
    const int64_t samples = Between(batch_size + 1, 3 * batch_size);
    WriteNpy("x.npy", index % 2 == 0 ? DrawImageLayers(samples) : DrawSequenceLayers(samples));
    job_.model.layers.push_back({"linear", {{"out_features", 6}}});
    Append("flat", {{Norm("batch_norm1d")},
                    {{"layer_norm"}},
                    {Joined("add", "silu")},
                    {Joined("mul", "sigmoid")},
                    {}});
    job_.model.layers.push_back({"linear", {{"out_features", 3}}});

    Strings losses = Builtins().Names<LossDef>();
    std::erase(losses, "model");  // These jobs have targets.
    job_.loss = {losses[index % losses.size()]};
    Array targets = Array::Below({samples, 3}, 2, random_);
    if (job_.loss.type == "cross_entropy") {
      targets = Array::Below({samples}, 3, random_);
      targets.values[Between(0, samples - 1)] = -100;
    }
    WriteNpy("y.npy", targets);
    job_.seed = random_() >> 1;
    job_.data.drop_last = Coin();
    job_.train = {.batch_size = batch_size, .steps = 5};
    if (Between(0, 2) == 0) job_.train.micro_batch_size = Between(3, 8);
    if (Coin()) job_.train.clip_grad_norm = 0.5;
  }

  std::mt19937_64 random_ = SeededRandom();
  std::map<std::string, size_t> next_choice_;
};

TEST_F(RankCount, RandomJobsOfAllLayersAndLossesGiveTheSameLosses) {
  std::set<std::string> used;
  for (int index = 0; index < (IsLongRun() ? 1000 : 24); ++index) {
    DrawJob(index);
    const int ranks = static_cast<int>(Between(2, 8));
    SCOPED_TRACE(absl::StrCat("job ", index, " on ", ranks, " ranks"));
    const Trained alone = Train();
    const Trained split = Train({ranks});
    for (size_t i = 0; i < alone.steps.size(); ++i)
      ASSERT_NEAR(split.steps[i].loss, alone.steps[i].loss, 2e-5) << "step " << i + 1;
    ASSERT_NEAR(split.eval.loss, alone.eval.loss, 2e-5);
    for (const LayerSpec& layer : job_.model.layers) {
      used.insert(layer.type);
      for (const LayerSpec& inner : layer.layers) used.insert(inner.type);
    }
  }
  EXPECT_THAT(used, testing::UnorderedElementsAreArray(Builtins().Names<LayerDef>()));
}

}  // namespace
}  // namespace lockstep::test
