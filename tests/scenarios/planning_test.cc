// What `check` says about memory, and what `train` does about it.

#include <cstring>
#include <regex>

#include "absl/strings/str_split.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class Planning : public Scenario {
 protected:
  Planning() {
    auto random = SeededRandom();
    std::string text(1 << 16, ' ');
    for (char& letter : text) letter = static_cast<char>('a' + random() % 26);
    WriteText("corpus.txt", text);
    WriteText("job.yaml", R"(
data: {train: {format: text, path: corpus.txt, sequence_length: 64}}
model: {type: gpt2, config: {vocab_size: 256, n_embd: 32, n_layer: 12, n_head: 2}}
loss: {type: cross_entropy}
optimizer: {type: adamw}
train: {batch_size: 64, steps: 2}
cluster: {threads: 1}
)");
  }

  // A Llama of 7 billion parameters, of which there is only a config.json.
  static void WriteLargeJob() {
    WriteText("model/config.json", R"({"model_type": "llama", "hidden_size": 4096,
        "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
        "vocab_size": 32000, "max_position_embeddings": 4096, "tie_word_embeddings": false})");
    WriteText("job.yaml", R"(
data: {train: {format: text, path: corpus.txt, sequence_length: 2048}}
model: {pretrained: model}
loss: {type: cross_entropy}
optimizer: {type: adamw}
train: {batch_size: 16, steps: 2, precision: tf32}
device: cuda
cluster: {communicator: nccl}
)");
  }

  static void WriteLlama8BJob() {
    WriteLargeJob();
    WriteText("model/config.json", R"({"model_type": "llama", "intermediate_size": 14336,
      "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072,
      "rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", "factor": 8.0,
      "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}})");
  }

  Json Figures(const std::string& arguments) const {
    return Json::parse(Lockstep("check job.yaml --json " + arguments).out);
  }

  double BytesOfTwoRanks(const std::string& arguments) const {
    const Json figures = Figures("-n 2" + arguments);
    return 2 * (figures.at("device_bytes").get<double>() + figures.at("host_bytes").get<double>());
  }

  // Returns the arguments for each piece of advice in a refusal.
  static Strings Remedies(const std::string& message, const std::string& usual_ranks) {
    Strings remedies;
    const std::regex setting(R"((train\.\w+): (\w+))");
    for (const std::string& part : Strings(absl::StrSplit(message, "; or "))) {
      std::smatch ranks;
      std::string arguments =
          std::regex_search(part, ranks, std::regex(R"(-n \d+)")) ? ranks.str() : usual_ranks;
      for (std::sregex_iterator it(part.begin(), part.end(), setting), end; it != end; ++it)
        absl::StrAppend(&arguments, " --set ", it->str(1), "=", it->str(2));
      remedies.push_back(arguments);
    }
    return remedies;
  }
};

TEST_F(Planning, AutoRecomputesOnlyToFitAndChangesNoBit) {
  const Result roomy = Lockstep("train job.yaml -n 2 --output roomy");
  EXPECT_THAT(roomy.err, Not(HasSubstr("recomputes")));
  LimitMemory(1.1 * BytesOfTwoRanks(" --set train.recompute=true"));
  EXPECT_THAT(Lockstep("check job.yaml -n 2").out, HasSubstr("recomputes activations"));
  const Result tight = Lockstep("train job.yaml -n 2 --output run --profile");
  EXPECT_THAT(tight.err, HasSubstr("recomputes activations"));
  EXPECT_EQ(ReadText("run/model.safetensors"), ReadText("roomy/model.safetensors"));
  EXPECT_THAT(ReadText("run/job.yaml"), HasSubstr("recompute: auto"));
  // The workers have followed the launcher's choice.
  const std::string trace = ReadText("run/trace.json");
  EXPECT_GT(CountOf("\"attention\"", trace), CountOf("\"attention_grad\"", trace));
}

TEST_F(Planning, AResumedRunMayChangeRecompute) {
  const std::string job = " --set train.batch_size=4 --set model.config.n_layer=3";
  const Arrays unbroken = Train(2, "--set train.steps=4" + job);
  Train(2, "--set train.recompute=true" + job);
  EXPECT_EQ(
      Lockstep("train run -n 2 --resume --set train.steps=4 --set train.recompute=false").code, 0);
  EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")), unbroken, 0));
  ExpectRefusal("check job.yaml --set train.recompute=maybe", {"true or false or auto"});
}

TEST_F(Planning, AJobThatDoesNotFitIsToldWhatDoes) {
  LimitMemory(0.7 * BytesOfTwoRanks(""));
  const std::string never = " --set train.recompute=false";
  const Result refused = Lockstep("check job.yaml -n 2" + never);
  EXPECT_EQ(refused.code, 2);
  EXPECT_TRUE(Mentions(refused.out, {"Memory per rank", "activations", "scratch"}));
  EXPECT_TRUE(Mentions(refused.err, {"job.yaml:6", "micro_batch_size", "train.recompute: true"}));
  for (const std::string& remedy : Remedies(refused.err, "-n 2"))
    EXPECT_EQ(Lockstep(absl::StrCat("check job.yaml", never, " ", remedy)).code, 0) << remedy;
  EXPECT_EQ(Figures("-n 2" + never).at("fits"), false);
  ExpectRefusal("train job.yaml -n 2" + never, {"the job needs", "train.recompute: true"});
  EXPECT_THAT(
      Lockstep("check job.yaml -n 2 --set train.reproducible=true --set train.micro_batch_size=32" +
               never)
          .err,
      HasSubstr("changes the result, as it rounds the sums in another order"));
}

TEST_F(Planning, GpusArePlannedFromAConfigAlone) {
  WriteLargeJob();
  const Json figures = Figures("-n 8 --device-memory 1T");
  constexpr int64_t kParameters = 6'738'415'616;  // As transformers counts Llama 2 7B.
  EXPECT_EQ(figures.size(), 9);
  EXPECT_EQ(figures.at("parameters"), kParameters);
  EXPECT_EQ(figures.at("trained_parameters"), kParameters);
  EXPECT_EQ(figures.at("samples"), 31);
  EXPECT_EQ(figures.at("fits"), true);
  EXPECT_GT(figures.at("device_bytes"), 16 * kParameters);
  EXPECT_GT(figures.at("bytes_moved"), 12 * kParameters);
  // The usual rule is 6 for each parameter and token, which leaves out attention.
  EXPECT_NEAR(figures.at("flops").get<double>() / (6.0 * kParameters * 2 * 2048), 1, 0.05);

  const double gib = figures.at("device_bytes").get<double>() / (1 << 30);
  const auto check = [&](double size) {
    return Lockstep(
        absl::StrCat("check job.yaml -n 8 --set train.recompute=false --set train.shard=false "
                     "--device-memory ",
                     size, "G"));
  };
  EXPECT_EQ(check(gib + 2.01).code, 0);
  EXPECT_EQ(check(gib + 1.99).code, 2);
}

TEST_F(Planning, LoraOnLlama8BFitsOneGpuOf24GiB) {
  WriteLlama8BJob();
  const Json figures = Figures(
      "--device-memory 24G --set train.precision=bf16 --set train.batch_size=1 "
      "--set model.lora={r:\t16,target_modules:\tall-linear}");
  constexpr int64_t kBase = 8'030'261'248;  // As transformers and PEFT count them.
  constexpr int64_t kAdapter = 41'943'040;
  EXPECT_EQ(figures.at("parameters"), kBase + kAdapter);
  EXPECT_EQ(figures.at("trained_parameters"), kAdapter);
  EXPECT_EQ(figures.at("fits"), true);
  EXPECT_GT(figures.at("device_bytes"), 2 * kBase);
}

TEST_F(Planning, AllOfLlama8BFitsEightGpusOf80GiBOnceItIsSharded) {
  WriteLlama8BJob();
  const std::string job =
      "-n 8 --device-memory 80G --set train.precision=bf16 --set train.batch_size=8";
  const Json figures = Figures(job);
  EXPECT_EQ(figures.at("trained_parameters"), 8'030'261'248);
  EXPECT_TRUE(figures.at("fits") && figures.at("sharded"));
  EXPECT_TRUE(Mentions(Lockstep("check job.yaml " + job).out,
                       {"shards its state", "Sharding:", " without", "no fewer than"}));
  EXPECT_EQ(Figures(job + " --set train.shard=false").at("fits"), false);
}

TEST_F(Planning, AutoShardsOnlyToFitAndChangesNoBit) {
  const std::string job =
      " -n 6 --set model.config={vocab_size:\t256,n_embd:\t384,n_layer:\t3,n_head:\t2}"
      " --set train.batch_size=6 --set train.precision=bf16 --set train.reproducible=true --set "
      "train.micro_batch_size=1";
  EXPECT_THAT(Lockstep("train job.yaml --output roomy" + job).err, Not(HasSubstr("shards")));
  const Json figures = Figures(job + " --set train.shard=true");
  LimitMemory(1.05 * 6 *
              (figures.at("device_bytes").get<double>() + figures.at("host_bytes").get<double>()));
  EXPECT_THAT(Lockstep("train job.yaml --output run" + job).err, HasSubstr("shards its state"));
  EXPECT_TRUE(ReadText("run/model.safetensors") == ReadText("roomy/model.safetensors"));
  EXPECT_TRUE(std::filesystem::exists(
      "run/checkpoints/step-00000002/optimizer-00006-of-00006.safetensors"));
  EXPECT_THAT(ReadText("run/job.yaml"), HasSubstr("shard: auto"));
}

TEST_F(Planning, ShardsChangeNoBitOfARecomputingModelWithATiedHead) {
  const std::string job =
      "--set train.batch_size=6 --set model.config.n_layer=2 --set train.precision=bf16 --set "
      "train.recompute=true";
  EXPECT_TRUE(Close(Train(3, job + " --set train.shard=true"), Train(3, job), 0));
}

TEST_F(Planning, Gpt2WithItsDefaultsKeepsToItsBudgetOfBytesOnAGpu) {
  WriteText("text.txt", std::string(64 << 10, 'a'));
  WriteText("job.yaml", R"(
data: {train: {format: text, path: text.txt, sequence_length: 1024}}
model: {type: gpt2}
loss: {type: cross_entropy}
optimizer: {type: adamw}
train: {batch_size: 32, steps: 1, precision: bf16}
)");
  const Json figures = Figures("--device-memory 80G");
  EXPECT_EQ(figures.at("parameters"), 124'439'808);
  EXPECT_GT(figures.at("flops"), 6.0 * 124e6 * 32 * 1024);
  EXPECT_LT(figures.at("bytes_moved"), 90e9);
}

TEST_F(Planning, AdviceForGpusMayTakeSeveralSettings) {
  WriteLargeJob();
  const std::string check = "check job.yaml --set train.recompute=false --device-memory 110G ";
  const Result refused = Lockstep(check + "-n 2");
  EXPECT_EQ(refused.code, 2);
  EXPECT_TRUE(Mentions(refused.err, {"recompute: true and train.micro_batch_size", "use -n "}));
  for (const std::string& remedy : Remedies(refused.err, "-n 2"))
    EXPECT_EQ(Lockstep(check + remedy).code, 0) << remedy;
  EXPECT_THAT(Lockstep("check job.yaml --device-memory 80G").err, HasSubstr("train.shard: true"));
  EXPECT_THAT(Lockstep("check job.yaml --device-memory 24G").err, HasSubstr("model.freeze"));
}

TEST_F(Planning, ADeviceMemoryNeedsAUnitAndRoomForTheDriver) {
  for (const std::string size : {"80", "2G", "-8G", "G", "nanG", "80X"})
    ExpectRefusal("check job.yaml --device-memory=" + size, {"--device-memory", "as in 80G"});
  ExpectRefusal("check job.yaml --device-memory 80G --device cpu", {"remove --device cpu"});
}

TEST_F(Planning, Bf16SaysWhereItGainsNothing) {
  const std::string job = " job.yaml -n 1 --set train.batch_size=2 --set model.config.n_layer=1";
  const std::string in_bf16 = job + " --set train.precision=bf16";
  SetVariable("ONEDNN_MAX_CPU_ISA", "AVX2");
  EXPECT_THAT(Lockstep("check" + job).out, Not(HasSubstr("no speed")));
  EXPECT_THAT(Lockstep("check" + in_bf16).out, HasSubstr("gains no speed"));
  const Result trained = Lockstep("train" + in_bf16);
  EXPECT_EQ(trained.code, 0);
  EXPECT_THAT(trained.err, HasSubstr("gains no speed"));
}

TEST_F(Planning, ADeviceWithoutBf16KernelsSaysThatItComputesInFloat32) {
  WriteClassifier(12);
  const std::string job = UseSim("no_bf16") + " --set train.precision=";
  EXPECT_THAT(Lockstep("check job.yaml " + job + "bf16").out, HasSubstr("computes in float32"));
  EXPECT_TRUE(Close(Train(1, job + "bf16"), Train(1, job + "fp32"), 0));
}

#if !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)  // They add memory of their own.
// Code is left out on both sides, since other tests' processes share it.
TEST_F(Planning, TheFigureIsWhatTheProcessesHold) {
  const auto held = [&](const std::string& arguments) {
    const auto launcher = StartEndless(2, arguments);
    WaitUntil([] { return Events("step").size() >= 3; });
    std::vector<pid_t> processes = WorkerPids();
    processes.push_back(launcher->pid());
    double bytes = 0;
    for (const pid_t pid : processes) {
      const std::string text = ReadText(absl::StrCat("/proc/", pid, "/smaps_rollup"));
      for (const char* field : {"Pss_Anon:", "Pss_Shmem:"})
        bytes += 1024 * std::stod(text.substr(text.find(field) + std::strlen(field)));
    }
    return bytes;
  };
  const std::string tiny = " --set train.batch_size=2 --set model.config.n_layer=1";
  const double code = BytesOfTwoRanks(tiny) - held(tiny);
  EXPECT_GT(code, 0);
  EXPECT_LT(code, 64 << 20);
  const std::string wide = " --set model.config.n_embd=256 --set train.batch_size=4";
  for (const std::string& job :
       {std::string(" --set train.batch_size=128"),
        wide +
            " --set train.precision=bf16 --set train.recompute=true --set train.micro_batch_size=1",
        wide + " --set model.freeze=transformer.h.*.mlp.*"}) {
    EXPECT_NEAR((BytesOfTwoRanks(job) - code) / held(job), 1, 0.1) << job;
  }
}
#endif

}  // namespace
}  // namespace lockstep::test
