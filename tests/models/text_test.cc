// A language model's tokenizer, its overrides and its settings for generation. What needs
// transformers is in tests/text.

#include <csignal>

#include "tests/models/pretrained.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class TextModel : public Pretrained {
 protected:
  TextModel() {
    SetVariable("LOCKSTEP_PYTHON", "/no/such/python");
    SetVariable("LOCKSTEP_CACHE", fs::absolute("cache"));
  }

  // A job on text for a model of 300 tokens that has no tokenizer.
  void UseTextJob() const {
    WriteText("a.txt", std::string(100, 'a'));
    WriteText("job.yaml", R"(
data: {train: {format: text, path: a.txt, sequence_length: 4}}
model: {type: gpt2, config: {vocab_size: 300, n_embd: 4, n_head: 1, n_layer: 1, n_positions: 8}}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 2, steps: 1})");
    Train(1);
    fs::rename("run/huggingface", "source");
  }

  std::string Continue(const std::string& flags, const std::string& job = "job.yaml") const {
    return Succeed(absl::StrCat("generate ", job, " --prompt-ids 5,6 ", flags));
  }
};

TEST_F(TextModel, WeightsForOtherTokensAreNeverFedBytes) {
  UseTextJob();
  for (const std::string weights :
       {" --set model.pretrained=source", " --set model.weights=source/model.safetensors"}) {
    const Strings advice = {"300 tokens but no tokenizer", "data.tokenize to false"};
    ExpectRefusal("check job.yaml" + weights, advice);
    ExpectRefusal("generate job.yaml --prompt a" + weights, advice);
    Succeed("check job.yaml --set data.tokenize=false" + weights);
  }
  ExpectRefusal("check job.yaml --set data.tokenizer=source", {"source has no tokenizer.json"});
  // The run knows that it is a model of bytes.
  Succeed("train run --output more -n 1");
  EXPECT_THAT(Succeed("generate more --prompt ab --max-new-tokens 1"), testing::StartsWith("ab"));

  WriteText("ids.bin", std::string(100, '\1'));
  const std::string on_ids =
      " --set data.train={format:\ttokens,path:\tids.bin,sequence_length:\t4}";
  Succeed("train job.yaml --output ids -n 1" + on_ids);
  ExpectRefusal("check job.yaml --set data.eval={format:\ttext,path:\ta.txt}" + on_ids,
                {"no tokenizer"});
  ExpectRefusal("check job.yaml --set model.weights=ids/model.safetensors", {"no tokenizer"});
}

TEST_F(TextModel, IdsFromAnotherTokenizerThanTheWeightsAreRefused) {
  UseTextJob();
  WriteText("source/tokenizer.json", R"({"model": {"vocab": {"a": 0, "b": 1}}})");
  WriteText("ids.bin", std::string(100, '\1'));
  fs::create_directory("ids-tokenizer");
  const std::string check =
      "check job.yaml --set model.pretrained=source --set "
      "data.train={format:\ttokens,path:\tids.bin,sequence_length:\t4}";
  WriteText("ids-tokenizer/tokenizer.json",
            R"({"model": {"vocab": [["a", -1], ["b", -2], ["c", -3]]}})");
  Succeed(check);
  WriteText("ids-tokenizer/tokenizer.json", R"({"model": {"vocab": {"a": 1, "b": 0}}})");
  ExpectRefusal(check, {"ids-tokenizer, which numbers its tokens otherwise", "data.tokenizer"});
  Succeed(check + " --set data.tokenizer=ids-tokenizer");
}

TEST_F(TextModel, AMissingOrFailingPythonIsNamed) {
  UseTextJob();
  WriteText("source/tokenizer.json", "{}");
  for (const std::string command : {"check job.yaml", "generate job.yaml --prompt a"}) {
    ExpectRefusal(command + " --set model.pretrained=source",
                  {"/no/such/python cannot be run", "set LOCKSTEP_PYTHON", "pip install"});
  }
  SetVariable("LOCKSTEP_PYTHON", "false");
  const Result result = Lockstep("check job.yaml --set model.pretrained=source");
  EXPECT_EQ(result.code, 1);
  EXPECT_THAT(result.err, HasSubstr("false exited with status 1"));
}

TEST_F(TextModel, AStopSignalEndsTheWaitForPythonAndPythonToo) {
  UseTextJob();
  WriteText("source/tokenizer.json", "{}");
  WriteText("python", "#!/bin/sh\ntouch started\nexec sleep 600\n");
  fs::permissions("python", fs::perms::owner_all);
  SetVariable("LOCKSTEP_PYTHON", "./python");
  for (const char* command : {"train job.yaml", "check job.yaml", "generate job.yaml --prompt a"}) {
    fs::remove("started");
    Process launcher(Command(absl::StrCat(command, " --set model.pretrained=source")));
    WaitUntil([] { return fs::exists("started"); });
    const pid_t python = ChildrenOf(launcher.pid()).at(0);
    kill(launcher.pid(), SIGTERM);
    EXPECT_NE(launcher.Wait().code, 0) << command;
    WaitUntil([&] { return !IsAlive(python); });
  }
}

TEST_F(TextModel, AVersion1RunKeepsItsBytes) {
  CopyFixture("text_bytes_v1");
  EXPECT_NEAR(Json::parse(Succeed("eval run --json -n 1")).at("loss"),
              Json::parse(ReadText("eval.json")).at("loss"), 1e-5);
  EXPECT_EQ(Succeed("generate run --prompt the --temperature 0 --max-new-tokens 4"),
            ReadText("generated.txt"));
  // Its export had the source's tokenizer, which does not suit a model of bytes.
  WriteText("run/huggingface/config.json", R"({"lockstep_export": ["tokenizer.json"]})");
  WriteText("run/huggingface/tokenizer.json", "{}");
  Succeed("train run --resume -n 1 --set train.steps=4");
  EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")),
                    ParseArrays(ReadText("step-4.safetensors")), 1e-5));
  EXPECT_FALSE(fs::exists("run/huggingface/tokenizer.json"));
  Succeed("eval run -n 1");  // Its record has been written again.
}

TEST_F(TextModel, TheExportHasTheTokenizerThatWroteTheIdsThoughItsFolderHasGone) {
  Use("gpt2");
  WriteText("source/tokenizer.json", "the source's");
  WriteText("source/merges.txt", "the source's");
  const std::map<std::string, std::string> files = {{"tokenizer.json", "with added tokens"},
                                                    {"tokenizer.model", std::string("\xFF\0a", 3)},
                                                    {"additional_chat_templates/a.jinja", "a"}};
  for (const auto& [name, bytes] : files) WriteText("chat-tokenizer/" + name, bytes);
  WriteText("chat-tokenizer/generation_config.json", R"({"eos_token_id": [9]})");
  fs::copy("x.npy", "chat-inputs.npy");
  Train(1, "--set data.train.inputs=chat-inputs.npy");
  fs::remove_all("chat-tokenizer");
  fs::remove_all("run/huggingface");
  Succeed("train run --output more -n 1");
  for (const auto& [name, bytes] : files) EXPECT_EQ(ReadText("more/huggingface/" + name), bytes);
  EXPECT_FALSE(fs::exists("more/huggingface/merges.txt"));
  EXPECT_EQ(Json::parse(ReadText("more/huggingface/generation_config.json"))["eos_token_id"],
            Json::array({2, 9}));
  Succeed("train job.yaml --output more -n 1 --overwrite");
  EXPECT_FALSE(fs::exists("more/huggingface/additional_chat_templates"));
}

TEST_F(TextModel, ARaisedVocabularyGainsMeanRowsAndKeepsTheOldScores) {
  for (const auto& [model, table] :
       {std::pair{"gpt2", "transformer.wte.weight"}, {"llama", "model.embed_tokens.weight"}}) {
    Arrays expected = Use(model);
    const Array logits = Logits(Must(Load({"model.config.vocab_size=39"})).job, expected["inputs"]);
    for (size_t row = 0; row < logits.values.size() / 39; ++row) {
      double mean = 0;
      for (size_t id = 0; id < 37; ++id) {
        const double old = expected["logits"].values[row * 37 + id];
        ASSERT_NEAR(logits.values[row * 39 + id], old, 1e-4);
        mean += old / 37;
      }
      ASSERT_NEAR(logits.values[row * 39 + 38], mean, 1e-4);
    }
    ExpectRefusal(
        absl::StrCat("check job.yaml --set model.config.vocab_size=39 --set model.freeze=", table),
        {"is frozen", "take it out of model.freeze"});
  }
}

TEST_F(TextModel, AnOverrideIsNamedAtTheStartAndInTheExport) {
  Use("llama");
  const std::string train = "train job.yaml --output run -n 1 --overwrite --set model.config=";
  const std::string note = "is not the model that";
  EXPECT_THAT(Lockstep(train + "{attention_dropout:\t0.1,rope_theta:\t5e1}").err,
              testing::Not(HasSubstr(note)));
  EXPECT_FALSE(Json::parse(ReadText("run/huggingface/config.json")).contains("lockstep_overrides"));

  EditConfig({{"rope_scaling", {{"factor", 8}}}});
  const Json overrides = {"rope_theta from 50.0 to 7.0", "eos_token_id from [2] to [4]",
                          "rope_scaling.factor from 8.0 to nothing"};
  const Result result = Lockstep(train + "{rope_scaling:\tnull,rope_theta:\t7,eos_token_id:\t4}");
  EXPECT_TRUE(Mentions(result.err, {note, overrides[0], overrides[1], overrides[2]}));
  EXPECT_EQ(Json::parse(ReadText("run/huggingface/generation_config.json"))["eos_token_id"], 4);

  fs::remove_all("source");
  EXPECT_THAT(Lockstep("train run --resume -n 1 --set train.steps=4").err, HasSubstr(note));
  EXPECT_THAT(Lockstep("generate run --prompt-ids 1 --max-new-tokens 1").err, HasSubstr(note));
  const Json config = Json::parse(ReadText("run/huggingface/config.json"));
  EXPECT_EQ(config["lockstep_overrides"], overrides);
  EXPECT_EQ(config["rope_theta"], 7);
  EXPECT_FALSE(config.contains("rope_scaling"));
}

TEST_F(TextModel, LeftoverKeysOfGpt2MediumAndLlama1AreIgnored) {
  Use("gpt2");
  EditConfig({{"n_special", 0}, {"predict_special_tokens", true}});
  EXPECT_THAT(Must(Load()).job.model.overrides, testing::IsEmpty());
  Use("llama");
  EditConfig({{"max_sequence_length", 2048}});
  EXPECT_THAT(Must(Load()).job.model.overrides, testing::IsEmpty());
}

TEST_F(TextModel, PublishedSettingsForGenerationApplyUnlessFlagsReplaceThem) {
  Use("llama");
  const auto publish = [](const std::string& settings) {
    WriteText("source/generation_config.json",
              absl::StrCat(R"({"eos_token_id": 99, "max_new_tokens": 12)", settings, "}"));
  };
  publish("");
  const std::string greedy = Continue("--temperature 0");
  const std::string flags = "--temperature 2 --top-k 20 --top-p 0.8 --repetition-penalty 1.5";
  const std::string sampled = Continue(flags);
  EXPECT_EQ(CountOf(",", greedy), 13);
  EXPECT_NE(sampled, greedy);
  EXPECT_EQ(Continue(""), greedy);
  publish(R"(, "do_sample": false, "temperature": 2)");
  EXPECT_EQ(Continue("--seed 3"), greedy);
  publish(R"(, "do_sample": true, "temperature": 2, "top_k": 20, "top_p": 0.8,
             "repetition_penalty": 1.5, "num_beams": 1, "suppress_tokens": [])");
  EXPECT_EQ(Continue(""), sampled);
  EXPECT_EQ(Continue("--top-p 0 --repetition-penalty 1"), greedy);
  publish(R"(, "do_sample": true, "min_p": 1)");
  EXPECT_EQ(Continue(""), greedy);

  const std::string first = Continue("--temperature 0 --max-new-tokens 1");
  WriteText("source/generation_config.json",
            absl::StrCat(R"({"eos_token_id": [99, )", first.substr(4), "]}"));
  EXPECT_EQ(Continue(""), first);
}

TEST_F(TextModel, ASettingForGenerationThatIsNotImplementedIsRefused) {
  Use("gpt2");
  for (const auto& [settings, part] : {std::pair{R"({"num_beams": 4})", "'num_beams'; remove it"},
                                       {R"({"suppress_tokens": [3]})", "'suppress_tokens'"},
                                       {R"({"forced_eos_token_id": 0})", "'forced_eos_token_id'"},
                                       {R"({"top_p": "high"})", "top_p"},
                                       {R"({"max_length": 2})", "pass --max-new-tokens"},
                                       {"[", "download it again"}}) {
    WriteText("source/generation_config.json", settings);
    ExpectRefusal("generate job.yaml --prompt-ids 5,6", {"source/generation_config.json", part});
  }
  WriteText("source/generation_config.json", R"({"max_length": 2})");
  EXPECT_EQ(CountOf(",", Continue("--max-new-tokens 1")), 2);
}

TEST_F(TextModel, SettingsForGenerationInAnOldConfigReachTheExportAndStayWithTheRun) {
  Use("gpt2");
  fs::remove("source/generation_config.json");
  EditConfig({{"do_sample", true}, {"max_length", 5}, {"eos_token_id", 99}});
  Train(1);
  fs::remove_all("source");
  EXPECT_EQ(
      Json::parse(ReadText("run/huggingface/generation_config.json")),
      Json({{"do_sample", true}, {"max_length", 5}, {"bos_token_id", 1}, {"eos_token_id", 99}}));
  EXPECT_EQ(CountOf(",", Continue("", "run")), 4);
  fs::remove_all("run/huggingface");
  EXPECT_EQ(CountOf(",", Continue("", "run")), 4);

  // A run that replaces this one does not take its settings.
  Use("gpt2");
  fs::remove("source/generation_config.json");
  Train(1, "--overwrite");
  EXPECT_FALSE(fs::exists("run/huggingface/generation_config.json"));
}

}  // namespace
}  // namespace lockstep::test
