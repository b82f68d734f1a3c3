// Output that nobody reads, and users' text on a terminal.

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "absl/strings/str_replace.h"
#include "core/base/file.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class Output : public Scenario {
 protected:
  Output() { WriteClassifier(8); }

  // Runs the program with a shell's `redirections`.
  Strings Redirected(const std::string& arguments, const std::string& redirections) const {
    Strings command = Command(arguments);
    command.insert(command.begin(), {"sh", "-c", "exec \"$@\" " + redirections, "sh"});
    return command;
  }

  // Makes a pipe named "pipe" that is full of newlines, and gives its reading end.
  static Fd FullPipe() {
    CHECK_EQ(mkfifo("pipe", 0600), 0);
    Fd reader(open("pipe", O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    const Fd writer(open("pipe", O_WRONLY | O_NONBLOCK | O_CLOEXEC));
    fcntl(writer.get(), F_SETPIPE_SZ, 4096);
    while (write(writer.get(), "\n", 1) == 1) {
    }
    return reader;
  }

  // Makes a terminal to which the link "terminal" leads, and gives its master end.
  static Fd Terminal() {
    Fd master(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC));
    CHECK_EQ(unlockpt(master.get()), 0);
    std::filesystem::remove("terminal");
    std::filesystem::create_symlink(ptsname(master.get()), "terminal");
    return master;
  }

  // Reads a little at a time, until every writer has closed its end.
  static std::string ReadSlowly(const Fd& reader) {
    std::string text;
    WaitUntil([&] {
      std::array<char, 512> bytes{};
      const ssize_t count = read(reader.get(), bytes.data(), bytes.size());
      text.append(bytes.data(), std::max<ssize_t>(count, 0));
      return count == 0 || (count < 0 && errno != EAGAIN);
    });
    return text;
  }

  static void AwaitStep(int64_t step) {
    WaitUntil([&] { return std::ssize(Events("step")) >= step; });
  }

  // Gives what a command that must succeed shows on a terminal.
  std::string OnTerminal(const std::string& arguments) const {
    const Fd master = Terminal();
    Process process(Redirected(arguments, ">terminal 2>&1"));
    std::string text = ReadSlowly(master);
    EXPECT_EQ(process.Wait().code, 0) << text;
    return absl::StrReplaceAll(text, {{"\r\n", "\n"}});
  }

  // Each class and column has codes in its name.
  static void WriteTableWithCodes() {
    std::string table = "a\x1b]0;title\a,t\n";
    for (int i = 0; i < 20; ++i)
      absl::StrAppend(&table, i, ",\x1b[2J\xc2\x9b\xe2\x80\xaek", i % 2, "\n");
    WriteText("d.csv", table);
    WriteText("job.yaml", R"(
data: {train: {format: csv, path: d.csv, target: t}, eval: {split: 0.2}}
model: {layers: [{type: linear, out_features: 2}]}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 4, steps: 3}
)");
  }

  static bool HasCodes(std::string_view text) {
    return Mentions(text, {"\x1b"}) || Mentions(text, {"\a"}) || Mentions(text, {"\xc2\x9b"}) ||
           Mentions(text, {"\xe2\x80\xae"});
  }
};

TEST_F(Output, AFullPipeHoldsUpNeitherTrainingNorASignalNorTheExit) {
  const Fd reader = FullPipe();
  Process launcher(
      Redirected("train job.yaml --output run -n 2 --set train.steps=1e9", ">pipe 2>&1"));
  AwaitStep(20);
  kill(launcher.pid(), SIGTERM);
  EXPECT_EQ(launcher.Wait().code, 75);
  EXPECT_FALSE(std::filesystem::is_empty("run/checkpoints"));
  // The reader may come back after the job has ended.
  EXPECT_TRUE(Mentions(ReadSlowly(reader), {"Training ", "Got SIGTERM", "is saved"}));
}

TEST_F(Output, AStoppedTerminalHoldsNothingUpAndStaysBlockingForOthers) {
  const Fd master = Terminal();
  Fd shared(open("terminal", O_WRONLY | O_NOCTTY));  // The launcher inherits it.
  ASSERT_EQ(tcflow(shared.get(), TCOOFF), 0);        // As Ctrl-S does.
  Strings command = Redirected("train job.yaml --output run -n 1 --set train.steps=1e9",
                               absl::StrCat(">&", shared.get(), " 2>&1"));
  command.front() = "bash";
  Process launcher(command);
  AwaitStep(20);
  EXPECT_EQ(fcntl(shared.get(), F_GETFL) & O_NONBLOCK, 0);
  kill(launcher.pid(), SIGTERM);
  EXPECT_EQ(launcher.Wait().code, 75);
  ASSERT_EQ(tcflow(shared.get(), TCOON), 0);
  shared = Fd();
  EXPECT_THAT(ReadSlowly(master), HasSubstr("is saved"));
}

TEST_F(Output, ASlowReaderGetsEveryLineInOrder) {
  const Fd reader = FullPipe();
  Process launcher(Redirected(
      "train job.yaml --output run -n 1 --set train.steps=300 --set train.eval_every_steps=1",
      ">pipe 2>&1"));
  AwaitStep(1);
  const std::string text = ReadSlowly(reader);
  EXPECT_EQ(launcher.Wait().code, 0);
  EXPECT_EQ(CountOf("eval at step ", text), 300);
  EXPECT_LT(text.find("eval at step 300"), text.find("Final evaluation"));
  EXPECT_TRUE(text.ends_with("Saved run/model.safetensors\n")) << text;
}

TEST_F(Output, AnEvaluationEndsUnreadAndItsResultWaitsForTheReader) {
  Train(1);
  const Fd reader = FullPipe();
  EXPECT_EQ(Process(Redirected("eval run -n 1", ">pipe")).Wait().code, 0);
  EXPECT_THAT(ReadSlowly(reader), HasSubstr(Lockstep("eval run -n 1").out));
}

TEST_F(Output, ACoordinatorServesAndStopsUnreadWhileGrpcLogs) {
  const Fd reader = FullPipe();
  Strings command = Redirected("coordinator --listen 127.0.0.1:0", "2>pipe >address");
  command.insert(command.begin(), {"env", "LOCKSTEP_TOKEN=0123456789abcdef", "GRPC_VERBOSITY=debug",
                                   "GRPC_TRACE=api"});
  Process coordinator(command);
  WaitUntil([] { return ReadFile("address", 1024).value_or("").ends_with("\n"); });
  kill(coordinator.pid(), SIGTERM);
  EXPECT_EQ(coordinator.Wait().code, 0);
  EXPECT_THAT(ReadSlowly(reader), HasSubstr("grpc_"));
}

TEST_F(Output, AReaderThatHasGoneFailsAnEvaluationButNotTraining) {
  ASSERT_EQ(mkfifo("pipe", 0600), 0);
  const std::string no_reader = "3<>pipe >pipe 3<&-";
  EXPECT_EQ(
      Process(Redirected("train job.yaml --output run -n 1", no_reader + " 2>&1")).Wait().code, 0);
  EXPECT_EQ(Process(Redirected("train job.yaml --output closed -n 1", ">&- 2>&-")).Wait().code, 0);
  const Result result = Process(Redirected("eval run -n 1", no_reader)).Wait();
  EXPECT_EQ(result.code, 1);
  EXPECT_THAT(result.err, HasSubstr("cannot write to standard output: Broken pipe"));
}

TEST_F(Output, NamesAreShownAsTextInResultsAndErrors) {
  WriteTableWithCodes();
  const Result checked = Lockstep("check job.yaml");
  EXPECT_TRUE(Mentions(checked.out, {R"(a\x1b]0;title\x07)", R"(\x1b[2J\u009b\u202ek0)"}));
  const Result refused = Lockstep("check job.yaml --set data.train.target=absent");
  EXPECT_THAT(refused.err, HasSubstr(R"(a\x1b]0;title\x07)"));
  EXPECT_THAT(Lockstep("check \x1b[2J\xff.yaml").err, HasSubstr(R"(\x1b[2J\xff.yaml)"));
}

TEST_F(Output, ANewlineInANameBeginsNoLine) {
  WriteTableWithCodes();
  WriteText("d.csv", absl::StrReplaceAll(ReadText("d.csv"), {{"a\x1b]0;title\a", "\"a\nSaved\""}}));
  EXPECT_THAT(Lockstep("check job.yaml").out, HasSubstr(R"(a\nSaved)"));
  Strings command = Command("check");
  command.emplace_back("no\nSaved.yaml");
  EXPECT_THAT(Process(command).Wait().err, HasSubstr(R"(no\nSaved.yaml)"));
}

TEST_F(Output, WhatPythonPrintsIsShownAsText) {
  WriteText("text.txt", "some text");
  WriteText("tokenizer/tokenizer.json", "{}");
  WriteText("python", "#!/bin/sh\nprintf 'no \\033[2J model\\n' >&2\nexit 1\n");
  std::filesystem::permissions("python", std::filesystem::perms::owner_all);
  SetVariable("LOCKSTEP_PYTHON", "./python");
  const Result result = Lockstep(
      "check job.yaml --set data={\"tokenizer\":\"tokenizer\",\"train\":{\"format\":\"text\","
      "\"path\":\"text.txt\",\"sequence_length\":2}}");
  EXPECT_THAT(result.err, HasSubstr(R"(no \x1b[2J model)"));
}

TEST_F(Output, TheProgressBarIsAllThatActsOnATerminalOrInALog) {
  WriteTableWithCodes();
  SetVariable("TERM", "xterm");
  SetVariable("LOCKSTEP_HOST_NAME", "host\x1b[2J\xc2\x9b");
  const std::string shown = OnTerminal("train job.yaml -n 1 --output run\a");
  EXPECT_TRUE(Mentions(shown, {"\r\x1b[K[", R"(run\x07/model.safetensors)"}));
  EXPECT_FALSE(HasCodes(absl::StrReplaceAll(shown, {{"\r\x1b[K", ""}}))) << shown;
  EXPECT_THAT(ReadText("run\a/logs/rank-0.log"), HasSubstr(R"(on host\x1b[2J\u009b)"));
  EXPECT_FALSE(HasCodes(ReadText("run\a/metrics.jsonl")));
  EXPECT_EQ(Events("membership", "run\a").back()["ranks"][0]["host"], "host\x1b[2J\xc2\x9b");
}

TEST_F(Output, PredictionsAreExactExceptOnATerminal) {
  WriteTableWithCodes();
  Train(1);
  EXPECT_THAT(Lockstep("predict run --inputs d.csv").out,
              HasSubstr(",\x1b[2J\xc2\x9b\xe2\x80\xaek"));
  for (const std::string output : {"", " --output /dev/stdout"}) {
    const std::string shown = OnTerminal("predict run --inputs d.csv" + output);
    EXPECT_THAT(shown, HasSubstr(R"(,\x1b[2J\u009b\u202ek)"));
    EXPECT_FALSE(HasCodes(shown));
  }
}

TEST_F(Output, GeneratedTextIsExactExceptOnATerminal) {
  std::string text;
  for (int i = 0; i < 100; ++i) text += "\x1b\xc3\xa9";
  WriteText("text.txt", text);
  WriteText("job.yaml", R"(
data: {train: {format: text, path: text.txt, sequence_length: 4}}
model: {layers: [{type: embedding, num_embeddings: 256, embedding_dim: 256}]}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 30}
train: {batch_size: 8, steps: 5}
)");
  Train(1);
  const std::string arguments = "generate run --prompt \x1b --temperature 0 --max-new-tokens 5";
  EXPECT_EQ(Lockstep(arguments).out, "\x1b\xc3\xa9\x1b\xc3\xa9\n");
  EXPECT_THAT(OnTerminal(arguments), HasSubstr("\\x1b\xc3\xa9\\x1b\xc3\xa9\n"));
}

}  // namespace
}  // namespace lockstep::test
