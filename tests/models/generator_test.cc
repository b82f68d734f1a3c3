// The generator's scores, against one pass over the whole text with no cache.

#include "core/infer/generator.h"

#include "core/model/model_family.h"
#include "core/state/weights.h"
#include "core/state/weights_file.h"
#include "tests/models/pretrained.h"

namespace lockstep::test {
namespace {

constexpr int kVocabulary = 37;

class Generating : public InTempFolder {
 protected:
  // Makes the job a small model of this family, with odd sizes and any window that it can have.
  void UseFamily(const std::string& name, int64_t positions) {
    const Attrs sizes = {{"vocab_size", kVocabulary},
                         {"n_positions", positions},
                         {"n_embd", 15},
                         {"n_layer", 2},
                         {"n_head", 3},
                         {"max_position_embeddings", positions},
                         {"hidden_size", 22},
                         {"intermediate_size", 29},
                         {"num_hidden_layers", 2},
                         {"num_attention_heads", 6},
                         {"num_key_value_heads", 2},
                         {"head_dim", 10},
                         {"pad_token_id", 0},
                         {"sliding_window", 21},
                         {"use_sliding_window", true},
                         {"max_window_layers", 1},
                         {"sliding_window_pattern", 2},
                         {"no_rope_layer_interval", 2},
                         {"query_pre_attn_scalar", 7},
                         {"final_logit_softcapping", 5.0}};
    job_.model = {.family = name};
    for (const Param& param : Must(Builtins().Find<FamilyDef>(name))->params) {
      if (sizes.Has(param.name)) job_.model.config.Set(param.name, sizes.Get(param.name));
    }
  }

  // Puts these layers between an embedding and a head.
  void UseLayers(std::vector<LayerSpec> layers) {
    layers.insert(layers.begin(),
                  {"embedding", {{"num_embeddings", kVocabulary}, {"embedding_dim", 8}}, "tokens"});
    layers.push_back({"linear", {{"out_features", kVocabulary}}});
    job_.model = {.layers = std::move(layers)};
  }

  // Gives the job weights that all matter, and returns a generator with them.
  std::unique_ptr<Generator> Start(bool fits_bf16 = false) {
    const Model model = Must(BuildForward(Builtins(), job_.model, {1, 1}, {}));
    Arrays weights = ParseArrays(Must(JoinWeightsFile({DrawWeights(model, 1)})));
    for (auto& [name, array] : weights) {
      for (double& value : array.values) {
        const auto noisy = static_cast<float>(value + std::normal_distribution(0.0, 0.25)(random_));
        value = fits_bf16 ? BFloat16::From(noisy).ToFloat() : noisy;
      }
    }
    WriteWeights(job_.model.weights = absl::StrCat(++files_, ".safetensors"), weights);
    return Must(Generator::Create(Builtins(), job_, {DeviceUnderTest(), 2}));
  }

  std::vector<int32_t> RandomText(int64_t length) {
    const Array ids = Array::Below({length}, kVocabulary, random_);
    return {ids.values.begin(), ids.values.end()};
  }

  // Gives the generator these beginnings of the text in turn. The reference is the CPU's, in
  // float32.
  void ExpectScores(Generator& generator, const std::vector<int32_t>& text, const Ints& lengths,
                    double tolerance = 1e-4) const {
    Job exact = job_;
    exact.train.precision = Precision::kFp32;
    const auto predictor = Must(Predictor::Create(Builtins(), exact, {"cpu", 1, {1}}));
    for (const int64_t length : lengths) {
      const Predictor::Output all = Must(predictor->Run({1, length}, text.data()));
      const std::span<const float> scores = Must(generator.Next(std::span(text).first(length)));
      EXPECT_TRUE(Close({{kVocabulary}, {scores.begin(), scores.end()}},
                        {{kVocabulary}, {all.values.end() - kVocabulary, all.values.end()}},
                        tolerance))
          << "after " << length << " tokens";
    }
  }

  static Strings LanguageFamilies() {
    Strings names = Builtins().Names<FamilyDef>();
    std::erase_if(names, [](const std::string& name) {
      return Must(Builtins().Find<FamilyDef>(name))->token_tables.empty();
    });
    EXPECT_THAT(names, testing::IsSupersetOf({"gpt2", "llama"}));
    return names;
  }

  std::mt19937_64 random_ = SeededRandom();
  Job job_;
  int files_ = 0;
};

// The steps cross a chunk, pages, the cache's first capacity, and end at the last position.
TEST_F(Generating, EachFamilyComputesEachTokenOnceWithAndWithoutAdapters) {
  for (const std::string& family : LanguageFamilies()) {
    for (const bool is_adapted : {false, true}) {
      SCOPED_TRACE(family + (is_adapted ? " with LoRA" : ""));
      UseFamily(family, 301);
      if (is_adapted) job_.model.lora = {.r = 3, .lora_alpha = 2, .target_modules = {"all-linear"}};
      const auto generator = Start(/*fits_bf16=*/is_adapted);
      ASSERT_OK(generator->caching());
      ExpectScores(*generator, RandomText(301), {1, 2, 4, 8, 63, 64, 65, 195, 240, 241, 280, 301});
      EXPECT_EQ(generator->computed(), 301);
    }
  }
}

TEST_F(Generating, GivesTheUncachedScoresOnAnyDevice) {
  for (const char* family : {"gpt2", "llama"}) {
    for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
      SCOPED_TRACE(family);
      UseFamily(family, 1000);
      job_.train.precision = precision;
      const bool rounds = precision == Precision::kBf16 && DeviceUnderTest() != "cpu";
      ExpectScores(*Start(), RandomText(241), rounds ? Ints{9, 10} : Ints{70, 71, 241},
                   rounds ? 0.1 : 1e-4);
    }
  }
}

TEST_F(Generating, ATextIsComputedFromWhereItDiffersFromTheLast) {
  UseFamily("llama", 200);
  const auto generator = Start();
  std::vector<int32_t> text = RandomText(150);
  ExpectScores(*generator, text, {150});
  text[70] = (text[70] + 1) % kVocabulary;
  ExpectScores(*generator, text, {100, 100, 40, 45});
  EXPECT_EQ(generator->computed(), 150 + 30 + 1 + 1 + 5);
}

TEST_F(Generating, AnInterruptedTextKeepsItsChunks) {
  UseFamily("llama", 400);
  const auto generator = Start();
  const std::vector<int32_t> text = RandomText(300);
  const auto has_begun = [&] { return generator->computed() > 0; };
  EXPECT_TRUE(absl::IsCancelled(generator->Next(text, has_begun).status()));
  EXPECT_LT(generator->computed(), 299);
  ExpectScores(*generator, text, {300});
  EXPECT_EQ(generator->computed(), 300);
}

TEST_F(Generating, TheCacheFollowsTheTextAndNotTheModelsPositions) {
  UseFamily("llama", 1 << 30);
  const auto generator = Start();
  const std::vector<int32_t> text = RandomText(1000);
  Must(generator->Next(std::span(text).first(100)));
  const size_t at_first = generator->cache_bytes();
  EXPECT_LT(at_first, 1 << 20);
  ExpectScores(*generator, text, {1000});
  EXPECT_EQ(generator->cache_bytes(), 4 * at_first);
}

TEST_F(Generating, WeightsAreHeldAsBf16OnlyIfThatChangesNothing) {
  UseFamily("llama", 40);
  const size_t in_float32 = Start()->weights_bytes();
  const auto generator = Start(/*fits_bf16=*/true);
  EXPECT_LT(generator->weights_bytes(), in_float32 * 0.6);
  ExpectScores(*generator, RandomText(40), {30, 31});
}

TEST_F(Generating, BadTextsAreRefusedAndLeaveItUsable) {
  UseFamily("gpt2", 5);
  const auto generator = Start();
  EXPECT_TRUE(FailsWith(generator->Next(RandomText(6)).status(), {"6 tokens", "takes 5"}));
  EXPECT_TRUE(FailsWith(generator->Next(std::vector{1, 37, 2}).status(), {"no id 37"}));
  ExpectScores(*generator, RandomText(5), {5});
}

TEST_F(Generating, LayersThatKeepPositionsApartHaveACache) {
  const LayerSpec attention = {
      "attention", {{"num_heads", 2}, {"is_causal", true}, {"rope_theta", 30.0}}, "attention"};
  for (const std::vector<LayerSpec>& layers : std::vector<std::vector<LayerSpec>>{
           {},
           {{"position_embedding", {{"num_embeddings", 19}}},
            {"layer_norm"},
            attention,
            {"dropout", {}, "dropped"},
            {"concat", {{"dim", 2}}, "joined", {"tokens", "dropped"}},
            {"gelu"}}}) {
    UseLayers(layers);
    const auto generator = Start();
    ASSERT_OK(generator->caching());
    ExpectScores(*generator, RandomText(19), {1, 2, 19});
    EXPECT_EQ(generator->computed(), 19);
  }
}

TEST_F(Generating, LayersThatMixPositionsOtherwiseComputeTheWholeText) {
  const LayerSpec attention = {"attention", {{"num_heads", 2}}};
  const auto reshape = [](Ints shape) { return LayerSpec{"reshape", {{"shape", shape}}}; };
  for (const auto& [why, layers] : std::vector<std::pair<std::string, std::vector<LayerSpec>>>{
           {"not causal", {attention, attention}},
           {"conv2d",
            {reshape({1, -1, 8}),
             {"conv2d", {{"out_channels", 1}, {"kernel_size", 3}, {"padding", 1}}},
             reshape({-1, 8})}},
           // The op is one for rows, but here a row is all of the text.
           {"rms_norm",
            {reshape({-1}), {"rms_norm", {{"elementwise_affine", false}}}, reshape({-1, 8})}}}) {
    SCOPED_TRACE(why);
    UseLayers(layers);
    const auto generator = Start(/*fits_bf16=*/true);
    EXPECT_THAT(generator->caching().message(),
                testing::AnyOf(HasSubstr(why), HasSubstr("transpose")));
    ExpectScores(*generator, RandomText(20), {1, 5, 6, 20});
  }
}

}  // namespace
}  // namespace lockstep::test
