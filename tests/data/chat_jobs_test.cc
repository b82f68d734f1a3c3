// The program on chats. The package reads the files, with byte_tokenizer.py in place of
// transformers; tests/text has what needs that library.

#include <csignal>
#include <random>

#include "absl/strings/str_replace.h"
#include "tests/data/data_files.h"
#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

constexpr std::string_view kChatLlama = R"({type: llama, config: {vocab_size: 256, hidden_size: 24,
  intermediate_size: 35, num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2,
  initializer_range: 0.3}})";
constexpr std::string_view kChatGpt = R"({type: gpt2, config: {vocab_size: 256, n_embd: 18,
  n_layer: 2, n_head: 2, n_positions: 70, resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0,
  initializer_range: 0.3}})";

class ChatJob : public ReproducibleJob {
 protected:
  static constexpr int64_t kChats = 23;
  static constexpr int64_t kLength = 70;

  // Writes random conversations as chats.jsonl, and one by one as x.npy and y.npy.
  ChatJob() {
    WriteText(
        "python",
        absl::StrCat("#!/bin/sh\nexec ", (start_folder_ / "external/env/python").string(), " ",
                     (start_folder_ / "tests/data/byte_tokenizer.py").string(), " \"$@\"\n"));
    std::filesystem::permissions("python", std::filesystem::perms::owner_all);
    SetVariable("LOCKSTEP_PYTHON", std::filesystem::absolute("python"));
    SetVariable("PYTHONPATH", start_folder_ / "python");
    SetVariable("LOCKSTEP_CACHE", std::filesystem::absolute("cache"));
    WriteText("tokenizer/tokenizer.json", "{}");

    auto random = SeededRandom();
    Array inputs = Array::Filled({kChats, kLength}, 0);
    Array targets = Array::Filled({kChats, kLength}, -100);
    std::string lines;
    for (int64_t row = 0; row < kChats; ++row) {
      Json messages = Json::array();
      int64_t place = 0;
      for (int64_t turn = 0; turn < 2 + row % 2 * 2; ++turn) {
        const std::string role = turn % 2 == 0 ? "user" : "assistant";
        std::string content(1 + random() % 12, ' ');
        for (char& c : content) c = static_cast<char>('a' + random() % 26);
        messages.push_back({{"role", role}, {"content", content}});
        inputs.at({row, place++}) = role[0];
        for (const char c : content + "\n") {
          if (role == "assistant") targets.at({row, place - 1}) = c;
          inputs.at({row, place++}) = c;
        }
      }
      lines += Json{{"messages", messages}}.dump() + "\n";
    }
    WriteText("chats.jsonl", lines);
    WriteNpy("x.npy", inputs, DType::kI32);
    WriteNpy("y.npy", targets, DType::kI32);
    WriteChatJob(kChatLlama);
  }

  static void WriteChatJob(std::string_view model) {
    WriteText("job.yaml", absl::StrCat(R"(
data:
  train: {format: chat, path: chats.jsonl, sequence_length: 70, pack: true}
  eval: {split: 0.2}
  tokenizer: tokenizer
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 5, micro_batch_size: 1, steps: 12, reproducible: true}
model: )",
                                       model));
  }

  // Gives what `check` says of the data in `text`.
  std::string Check(const std::string& text) const {
    WriteText("chats.jsonl", text);
    const Result result = Lockstep("check job.yaml -n 1 --set data.eval=null");
    return result.code == 0 ? result.out : result.err;
  }
};

// With SGD at a rate of 1, equal weights after a step mean equal gradients.
TEST_F(ChatJob, APackedBatchHasTheLossAndGradientsOfItsConversationsOneByOne) {
  const std::string step =
      "--overwrite --set data.eval=null --set optimizer.lr=1 --set train.steps=1 "
      "--set train.batch_size=23 ";
  for (const std::string_view model : {kChatLlama, kChatGpt}) {
    WriteChatJob(model);
    const std::string chats = ReadText("job.yaml");
    WriteText("job.yaml", absl::StrReplaceAll(
                              chats, {{"chat, path: chats.jsonl, sequence_length: 70, pack: true",
                                       "npy, inputs: x.npy, targets: y.npy"}}));
    const Arrays expected = Train(1, step);
    const double loss = Field("step", "loss").at(0);
    WriteText("job.yaml", chats);
    for (const auto& [settings, most_rows] :
         {std::pair{"--set train.micro_batch_size=3", 14},
          {"--set data.train.pack=false", 23},
          {"--set loss.ignore_index=-1 --set train.recompute=true", 14}}) {
      SCOPED_TRACE(settings);
      EXPECT_TRUE(Close(Train(2, step + settings), expected, 2e-5));
      EXPECT_NEAR(Field("step", "loss").at(0), loss, 1e-5);
      EXPECT_LE(Field("step", "samples").at(0), most_rows);
    }
  }
}

TEST_F(ChatJob, TheNumberOfRanksALostRankAndAResumeChangeNoBit) {
  const std::string dropout = "--set model.config.attention_dropout=0.1";
  Process launcher(Resume(3, dropout + " --set train.steps=1e9"));
  AwaitGroup(0, 3);
  kill(WorkerPids()[1], SIGKILL);
  AwaitGroup(1, 3);
  StopAndExpectUnbroken(launcher, dropout);
  EXPECT_EQ(ReadText("loads"), "x");  // Neither a worker nor a later command tokenized again.
}

TEST_F(ChatJob, EvalRepeatsTheRunsFigureAndAResumeRefusesOtherData) {
  Train(2);
  const Result eval = Lockstep("eval run -n 1 --json");
  ASSERT_EQ(eval.code, 0) << eval.err;
  EXPECT_EQ(Json::parse(eval.out).at("loss"), Field("eval", "loss").back());
  ExpectRefusal("predict run --inputs chats.jsonl", {"use `lockstep generate`"});
  const std::string resume = "train run --resume -n 1 --set train.steps=13";
  ExpectRefusal(resume + " --set data.train.pack=false", {"data.train.pack", "other samples"});
  WriteText("chats.jsonl", absl::StrReplaceAll(ReadText("chats.jsonl"), {{"q", "Q"}}));
  EXPECT_TRUE(Mentions(Lockstep(resume).err, {"the data has changed", "chats.jsonl"}));
}

TEST_F(ChatJob, CheckShowsTheTrainedPartAsText) {
  const std::string said = Check(R"({"prompt": "\u001b[2J\n  trained | x", "completion": "B\nC"})");
  EXPECT_TRUE(Mentions(said, {"chats.jsonl:1, has 25 tokens, and is trained on 4:\n"
                              "          | u\\x1b[2J\\n\n"
                              "          |   trained | x\\n\n"
                              "          | a\n"
                              "  trained | B\\n\n"
                              "  trained | C\\n\n"}));
}

TEST_F(ChatJob, FilesAsPeopleSaveThemGiveTheSameData) {
  const Json first = {{"instruction", "a"}, {"input", "é"}, {"output", "b"}};
  const Json second = {{"prompt", "c"}, {"completion", "d"}, {"id", std::string(200'000, ']')}};
  const auto train_on = [&](const std::string& text) {
    WriteText("chats.jsonl", text);
    Train(1, "--overwrite --set data.eval=null --set train.steps=1");
    return ReadText("run/model.safetensors");
  };
  const std::string lines = absl::StrCat(first.dump(), "\n", second.dump(), "\n");
  const std::string expected = train_on(lines);
  EXPECT_TRUE(train_on(first.dump()) != expected);
  const Json array = Json::array({first, second});
  for (const std::string& text :
       {"\xEF\xBB\xBF" + absl::StrReplaceAll(lines, {{"\n", "\r\n \r\n"}}), array.dump(),
        array.dump(2, ' ', /*ensure_ascii=*/true), first.dump(2) + second.dump(2), Gzip(lines)}) {
    EXPECT_TRUE(train_on(text) == expected) << text.substr(0, 80);
  }
}

TEST_F(ChatJob, ABadLineIsNamedBeforeAnythingStarts) {
  const std::string good = R"({"prompt": "a", "completion": "b"})";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {good + "\n\n{\"prompt\": \"a\"\n" + good, "chats.jsonl:3: this is not JSON"},
      {good + "\n{\"prompt\": \"a", "chats.jsonl:2: this is not JSON"},
      {good + "\n{\"text\": \"a\"}", "chats.jsonl:2: this is no conversation, as it has 'text'"},
      {good + "\n{\"prompt\": \"\xE9\"}", "chats.jsonl:2: the line is not UTF-8"},
      {"[" + good + ", " + good + ", 7]", "chats.jsonl:1 (item 3): 7 is not an object"},
      {"\n[" + good + ",\n" + good, "chats.jsonl:2: the array is never closed"}};
  SetVariable("SECONDS_A_CHAT", "1000");  // No line is tokenized until all have been read.
  for (const auto& [text, message] : cases) {
    WriteText("chats.jsonl", text);
    const Result result = Lockstep("train job.yaml -n 1 --output run");
    EXPECT_EQ(result.code, 2);
    EXPECT_TRUE(Mentions(result.err, {message}));
    EXPECT_FALSE(std::filesystem::exists("run"));
  }
}

TEST_F(ChatJob, TokenizingShowsProgressAndCanBeInterrupted) {
  std::string lines;
  const Json chat = {{"prompt", "a"}, {"completion", "b"}, {"id", std::string(1000, 'x')}};
  for (int i = 0; i < 10'000; ++i) lines += chat.dump() + "\n";
  WriteText("chats.jsonl", lines);
  SetVariable("SECONDS_A_CHAT", "0.01");
  Process launcher(Command("train job.yaml -n 1 --output run"));
  WaitUntil([&] { return launcher.ErrorsSoFar().find("Tokenized ") != std::string::npos; });
  const std::vector<pid_t> children = ChildrenOf(launcher.pid());
  kill(launcher.pid(), SIGINT);
  EXPECT_EQ(launcher.Wait().code, 75);
  WaitUntil([&] { return std::ranges::none_of(children, IsAlive); });
  SetVariable("SECONDS_A_CHAT", "0");
  EXPECT_TRUE(Mentions(Check(lines), {"packs 10,000 conversations"}));
}

TEST_F(ChatJob, MemoryIsPlannedWithoutATokenizerOrPython) {
  SetVariable("LOCKSTEP_PYTHON", "/no/such/python");
  WriteChatJob(kChatGpt);
  WriteText("chats.jsonl", R"([{"a": "}\"{"}, {"b": {"c": "\\"}}, {}, {}, {}])");
  const std::string check =
      "check job.yaml --set data.tokenizer=null --set data.train.sequence_length=null";
  ExpectRefusal(check, {"needs a tokenizer"});
  const Result result = Lockstep(check + " --device-memory 24G");
  EXPECT_EQ(result.code, 0) << result.err;
  EXPECT_TRUE(Mentions(result.out, {"4 to train on, 1 to evaluate", "as a row of 70 tokens"}));
}

}  // namespace
}  // namespace lockstep::test
