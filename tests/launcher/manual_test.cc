// Runs the manual's job files and commands, as a reader would who follows a page from the top.
// Commands for several machines run on loopback. Those that a scheduler starts are in
// tests/cluster.

#include "tests/launcher/manual.h"

#include <sched.h>

#include <deque>
#include <regex>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "core/base/file.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using absl::StrContains;

// A block with one of these needs a download or a compiler, and is not run.
constexpr std::array kNeedsMore = {"init chat", "SmolLM2",  "./dev data",
                                   "c++ ",      "plugins:", "plugins="};

// Without -n, a command starts a rank for every core that it may use.
void KeepToTwoCores() {
  cpu_set_t cores;
  CHECK_EQ(sched_getaffinity(0, sizeof(cores), &cores), 0);
  for (int core = 0; CPU_COUNT(&cores) > 2; ++core) CPU_CLR(core, &cores);
  CHECK_EQ(sched_setaffinity(0, sizeof(cores), &cores), 0);
}

std::string WithAddress(const std::string& line, const std::string& address) {
  return std::regex_replace(line, std::regex(R"((--coordinator|--listen)[ =]\S+)"),
                            "$1 " + address);
}

class Reader : public Manual {
 protected:
  Reader() {
    KeepToTwoCores();
    fs::create_directory("bin");
    fs::create_symlink(start_folder_ / "launcher/lockstep", "bin/lockstep");
    fs::create_symlink(start_folder_ / "external/env/python", "bin/python3");
    SetVariable("PATH", absl::StrCat((top_ / "bin").string(), ":", std::getenv("PATH")));
    SetVariable("HOME", top_);
  }

  void EnterNewFolder() {
    const fs::path folder = top_ / absl::StrCat("folder-", ++folders_);
    fs::create_directory(folder);
    fs::current_path(folder);
    fs::create_directory_symlink(start_folder_ / "configs", "configs");
  }

  // A whole job becomes job.yaml and is trained, on made-up arrays. A part of one is laid over a
  // template, and only parsed.
  void FollowJob(const std::string& text) {
    const auto has = [&](const char* key) { return StrContains("\n" + text, key); };
    if (!has("\ndata:") || !has("\nmodel:") || !has("\ntrain:")) return CheckPartOfJob(text);
    EnterNewFolder();
    WriteText("job.yaml", text);
    auto random = SeededRandom();
    for (const std::string prefix : {"", "v"}) {
      WriteNpy(prefix + "x.npy",
               Array::Normal(has("conv2d") ? Shape{40, 1, 8, 8} : Shape{40, 20}, random));
      WriteNpy(prefix + "y.npy", Array::Below({40}, 10, random));
    }
    if (has("start.safetensors")) {
      Shell(
          "lockstep train job.yaml -n 1 --set model.weights=null --output first && "
          "cp first/model.safetensors start.safetensors");
    }
    NoteRanks(2);
    Shell("lockstep train job.yaml -n 2 --output trial");
    ++jobs_;
  }

  void FollowCommands(const std::string& text) {
    const std::regex is_ours(R"((source <\()?lockstep .*|python3 configs/.*)");
    for (const std::string& line : FindAll(R"( *(?:\./dev )?(.+))", text)) {
      if (!std::regex_match(line, is_ours)) continue;
      if (std::regex_match(line, std::regex(R"(lockstep init( \w+)? *(#.*)?)"))) EnterNewFolder();
      const bool chats = line.starts_with("lockstep chat ");
      if (!chats) Provide(line);
      if (chats) {
        ChatWithoutTokenizer(line);
      } else if (StrContains(line, "--listen")) {
        StartCoordinator(line);
      } else if (StrContains(line, "--coordinator")) {
        RunOnMachines(line);
      } else {
        Shell(line);
      }
      ++commands_;
    }
  }

  int jobs_ = 0;
  int commands_ = 0;

 private:
  static void Shell(const std::string& line) {
    const Result result = Process({"bash", "-o", "pipefail", "-c", line}).Wait();
    EXPECT_EQ(result.code, 0) << line << "\n" << result.err;
  }

  // A tokenizer needs transformers, so tests/text has the rest of this command.
  static void ChatWithoutTokenizer(std::string line) {
    line = std::regex_replace(line, std::regex(R"( runs/[\w-]+)"), " runs/text");
    Provide(line);
    EXPECT_THAT(Process({"bash", "-c", line}).Wait().err, HasSubstr("chat needs a tokenizer"));
  }

  // Its files are not there, so the check ends with those if all the keys are right.
  void CheckPartOfJob(const std::string& text) {
    const Json keys =
        Json::parse(Lockstep("schema").out).at("/definitions/job/properties"_json_pointer);
    const auto is_of_a_job = [&](const std::string& key) { return keys.contains(key); };
    if (std::ranges::none_of(FindAll(R"((?:^|\n)(\w+):)", text), is_of_a_job)) return;
    Shell("test -e base.yaml || lockstep init --output base.yaml");
    // Not every kind of data can be normalized.
    WriteText("plain.yaml", "extends: base.yaml\ndata: {normalize: null}\n");
    WriteText("part.yaml", "extends: plain.yaml\n" + text);
    const Result result = Lockstep("check part.yaml");
    EXPECT_TRUE(result.code == 0 || StrContains(result.err, " does not exist"))
        << text << result.err;
  }

  // What a command takes for granted: job.yaml from `lockstep init`, and the runs that it reads.
  // One that has a template's name is that template's.
  static void Provide(const std::string& line) {
    const auto init = [](const std::string& name) {
      Shell(
          absl::Substitute("test -e $0.yaml || lockstep init $0 --output $0.yaml || "
                           "lockstep init --output $0.yaml",
                           name));
    };
    const std::string reads = std::regex_replace(line, std::regex(R"(#.*|--output \S+)"), "");
    if (StrContains(reads, " job.yaml")) init("job");
    for (const std::string& name : FindAll(R"( runs/([\w-]+))", reads)) {
      if (fs::exists("runs/" + name)) continue;
      init(name);
      Shell(absl::StrCat("lockstep train ", name, ".yaml -n 1 --set train.steps=2"));
    }
  }

  // Gives its address.
  std::string StartCoordinator(const std::string& line) {
    const std::string said = absl::StrCat("coordinator-", coordinators_.size());
    coordinators_.emplace_back(
        Strings{"bash", "-c", absl::StrCat("exec >", said, " ", WithAddress(line, "127.0.0.1:0"))});
    Strings address;
    WaitUntil([&] {
      address = FindAll("Listening on (.*)\n", ReadFile(said, 1 << 10).value_or(""));
      return !address.empty();
    });
    return address.front();
  }

  // Each machine has the reader's files, and no run yet.
  void RunOnMachines(const std::string& line) {
    const std::string local =
        WithAddress(line, StartCoordinator("lockstep coordinator --listen HOST:PORT"));
    const Strings nodes = FindAll(R"(--nodes (?:\d+:)?(\d+))", line);
    std::deque<Process> machines;
    for (int i = 0; i < (nodes.empty() ? 1 : std::stoi(nodes.front())); ++i) {
      const fs::path folder = top_ / absl::StrCat("folder-", ++folders_);
      fs::create_directory(folder);
      for (const fs::path& entry : fs::directory_iterator(fs::current_path())) {
        if (entry.filename() != "runs") fs::create_symlink(entry, folder / entry.filename());
      }
      machines.emplace_back(Strings{"env", "-C", folder, absl::StrCat("LOCKSTEP_HOST_NAME=node", i),
                                    "bash", "-c", "exec " + local});
    }
    for (Process& machine : machines) {
      const Result result = machine.Wait();
      EXPECT_EQ(result.code, 0) << line << "\n" << result.err;
    }
  }

  const fs::path top_ = fs::current_path();
  int folders_ = 0;
  std::deque<Process> coordinators_;
};

TEST_F(Reader, ThePagesJobsAndCommandsRun) {
  for (const auto& [path, page] : Pages()) {
    SCOPED_TRACE(path);
    EnterNewFolder();
    for (const Passage& passage : page) {
      const auto needs = [&](const char* what) { return StrContains(passage.text, what); };
      if (std::ranges::any_of(kNeedsMore, needs)) continue;
      if (passage.language == "yaml") FollowJob(passage.text);
      if (passage.language == "sh") FollowCommands(passage.text);
    }
  }
  EXPECT_GE(jobs_, 2);
  EXPECT_GE(commands_, 10);
}

TEST_F(Reader, EachCommandHasExamplesThatRun) {
  for (const auto& [command, help] : HelpTexts()) {
    SCOPED_TRACE(command);
    const Strings parts = absl::StrSplit(help, "\nExamples:\n");
    ASSERT_EQ(parts.size(), 2);
    EXPECT_THAT(parts[1], HasSubstr("lockstep " + command));
    EnterNewFolder();
    const int before = commands_;
    FollowCommands(parts[1]);
    EXPECT_EQ(commands_ - before, CountOf("lockstep ", parts[1]));
  }
}

}  // namespace
}  // namespace lockstep::test
