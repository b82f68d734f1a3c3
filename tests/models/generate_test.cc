#include <cmath>
#include <numeric>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/infer/token_sampler.h"
#include "tests/models/pretrained.h"

namespace lockstep::test {
namespace {

std::vector<double> Frequencies(TokenSampler sampler, const std::vector<float>& logits) {
  constexpr int kDraws = 20'000;
  sampler.seed = SeededRandom()();
  std::vector<double> shares(logits.size());
  for (int i = 0; i < kDraws; ++i) shares.at(sampler.Draw(logits, i)) += 1.0 / kDraws;
  return shares;
}

TEST(TokenSampler, DrawsFromTheTemperedSoftmaxOfTheTopK) {
  const std::vector<float> logits = {std::log(2.0F), 0, -1e30F, std::log(4.0F), 0};
  const auto near = [](const std::vector<double>& shares) {
    return Pointwise(DoubleNear(0.02), shares);
  };
  EXPECT_THAT(Frequencies({}, logits), near({0.25, 0.125, 0, 0.5, 0.125}));
  EXPECT_THAT(Frequencies({.temperature = 0.5, .top_k = 2}, logits), near({0.2, 0, 0, 0.8, 0}));
  EXPECT_THAT(Frequencies({.top_k = 3}, logits), near({2.0 / 7, 1.0 / 7, 0, 4.0 / 7, 0}));
  for (const double temperature : {0.0, 1e-300}) {
    EXPECT_THAT(Frequencies({temperature, 99}, logits), near({0, 0, 0, 1, 0}));
  }
}

TEST(TokenSampler, AppliesTopPMinPAndThePenaltyAsTransformersDoes) {
  const std::vector<float> logits = {std::log(2.0F), 0, std::log(4.0F), 0};
  const auto near = [](const std::vector<double>& shares) {
    return Pointwise(DoubleNear(0.02), shares);
  };
  EXPECT_THAT(Frequencies({.top_p = 0.6}, logits), near({1.0 / 3, 0, 2.0 / 3, 0}));
  EXPECT_THAT(Frequencies({.min_p = 0.4}, logits), near({1.0 / 3, 0, 2.0 / 3, 0}));
  // top_p is a share of what top_k has left.
  EXPECT_THAT(Frequencies({.top_k = 2, .top_p = 0.6}, logits), near({0, 0, 1, 0}));
  const TokenSampler greedy = {.temperature = 0, .repetition_penalty = 1.5};
  const std::vector<int32_t> earlier = {0, 0};
  EXPECT_EQ(greedy.Draw(std::vector{3.0F, 2.1F}, 0, earlier), 1);
  EXPECT_EQ(greedy.Draw(std::vector{3.0F, 1.9F}, 0, earlier), 0);
  EXPECT_EQ(greedy.Draw(std::vector{-2.0F, -2.9F}, 0, earlier), 1);
}

// Most of these tokens are left out before the others are sorted.
TEST(TokenSampler, TopPOfALargeVocabularyIsItsFewestLikeliestTokens) {
  auto random = SeededRandom();
  std::vector<float> logits(300);
  std::vector<size_t> ranked(logits.size());
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::shuffle(ranked, random);
  // Each token has four fifths of the last one's probability, so 11 of them have 0.914 in all.
  std::vector<double> expected(logits.size());
  for (size_t rank = 0; rank < ranked.size(); ++rank) {
    logits[ranked[rank]] = static_cast<float>(std::log(0.8) * static_cast<double>(rank));
    if (rank < 11) expected[ranked[rank]] = 0.2 * std::pow(0.8, rank) / 0.914;
  }
  const std::vector<double> shares = Frequencies({.top_p = 0.9}, logits);
  EXPECT_THAT(shares, Pointwise(DoubleNear(0.015), expected));
  EXPECT_EQ(std::ranges::count(shares, 0), 300 - 11);
  EXPECT_EQ(TokenSampler{.top_p = 0}.Draw(std::vector<float>(300, 1), 0), 0);
}

using Generate = Pretrained;

TEST_F(Generate, TheNextTokenIsPyTorchsLikeliest) {
  for (const char* model : {"gpt2", "llama"}) {
    Arrays expected = Use(model);
    for (const int64_t length : {1, 7}) {
      const std::string prompt =
          absl::StrJoin(std::span(expected["inputs"].values).first(length), ",");
      const auto scores = std::span(expected["logits"].values).subspan((length - 1) * 37, 37);
      EXPECT_EQ(
          Succeed("generate job.yaml --temperature 0 --max-new-tokens 1 --prompt-ids " + prompt),
          absl::StrCat(prompt, ",", std::ranges::max_element(scores) - scores.begin(), "\n"));
    }
  }
}

TEST_F(Generate, TheSeedDecidesTheDrawsAndTheWindowSlides) {
  Use("gpt2");
  const std::string command =
      "generate job.yaml --prompt-ids 5,6 --max-new-tokens 30 --set model.config.eos_token_id=null";
  const Result first = Lockstep(command + " --seed 1");
  EXPECT_EQ(CountOf(",", first.out), 31);
  EXPECT_THAT(first.err, HasSubstr("only the last 16 tokens"));
  EXPECT_EQ(Succeed(command + " --seed 1"), first.out);
  EXPECT_NE(Succeed(command + " --seed 2"), first.out);
  EXPECT_EQ(Succeed(command + " --top-k 1"), Succeed(command + " --temperature 0"));
}

TEST_F(Generate, ATextThatOutgrowsTheContextGoesOnAsFromItsLastTokens) {
  Use("gpt2");
  const auto go_on = [&](std::span<const std::string> ids, int count) -> Strings {
    return absl::StrSplit(
        Succeed(absl::StrCat("generate job.yaml --temperature 0 --set "
                             "model.config.eos_token_id=null --prompt-ids ",
                             absl::StrJoin(ids, ","), " --max-new-tokens ", count)),
        absl::ByAnyChar(",\n"), absl::SkipEmpty());
  };
  Strings prompt;
  for (int id = 20; id < 34; ++id) prompt.push_back(absl::StrCat(id));
  const Strings text = go_on(prompt, 8);
  for (const size_t next : {17, 19, 21})
    EXPECT_EQ(go_on(std::span(text).subspan(next - 16, 16), 1).back(), text.at(next));
}

TEST_F(Generate, BadRequestsAreRefused) {
  Use("gpt2");
  ExpectRefusal("generate job.yaml --prompt-ids 1,37", {"no id 37", "0 to 36"});
  ExpectRefusal("generate job.yaml --prompt-ids 1,x", {"'x' is not a token id"});
  ExpectRefusal("generate job.yaml --prompt-ids ,", {"the prompt is empty"});
  ExpectRefusal("generate job.yaml --prompt hello", {"37 tokens", "--prompt-ids"});
  ExpectRefusal("generate job.yaml --prompt a --system b", {"--system", "--chat"});
  ExpectRefusal("chat job.yaml", {"needs a tokenizer"});
  ExpectRefusal("generate job.yaml", {"--prompt"});
  ExpectRefusal("generate job.yaml --prompt-ids 1 --temperature -1", {"--temperature"});
  ExpectRefusal("generate job.yaml --prompt-ids 1 --set model={type:\tgpt2,pretrained:\tnull}",
                {"names no weights"});
  Use("resnet18");
  ExpectRefusal("generate job.yaml --prompt-ids 1", {"needs a language model"});
}

}  // namespace
}  // namespace lockstep::test
