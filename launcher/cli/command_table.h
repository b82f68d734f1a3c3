// The command line as data: the parser, --help, completion and dispatch all work from it.

#ifndef LOCKSTEP_LAUNCHER_CLI_COMMAND_TABLE_H_
#define LOCKSTEP_LAUNCHER_CLI_COMMAND_TABLE_H_

#include <CLI/CLI.hpp>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/strings/str_join.h"
#include "launcher/commands/commands.h"

namespace lockstep {

struct Command {
  // What the command writes to standard output.
  enum class Output {
    kText,       // For people.
    kData,       // For programs, so only a terminal gets it escaped.
    kJobResult,  // The result of a job, which no reader of either stream may hold up.
    kJobLog,     // The same for a job whose result is elsewhere, so losing the text is no failure.
  };

  CLI::App& parser;
  Registry& registry;
  // Each runs after parsing and before `run`, and may refuse the command.
  std::vector<std::function<absl::Status()>> preparations;
  std::function<ExitCode()> run;
  Output output = Output::kText;
  // The words that complete an option's value. Other options go by their value's name:
  // files for FILE, PATH and JOB, and folders for DIR and RUN_DIR.
  std::map<const CLI::Option*, std::function<Strings()>> completions;
  std::vector<std::shared_ptr<void>> held;

  // A place for flags' values, which lasts as long as the command.
  template <typename T>
  T& Hold() {
    return *static_cast<T*>(held.emplace_back(std::make_shared<T>()).get());
  }

  bool is_hidden() const { return parser.get_group().empty(); }
};

inline std::string ExamplesFooter(const Strings& examples) {
  return absl::StrCat("Examples:\n  ", absl::StrJoin(examples, "\n  "));
}

struct CommandTable {
  CLI::App parser;
  Registry registry;
  std::deque<Command> commands;

  // tests/launcher/manual_test.cc runs the examples.
  Command& Add(const std::string& name, const std::string& purpose, const Strings& examples) {
    CLI::App* command = parser.add_subcommand(name, purpose)->footer(ExamplesFooter(examples));
    return commands.emplace_back(*command, registry);
  }
};

// Adds the commands that are for people, in the order of --help.
void AddCommands(CommandTable& table);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLI_COMMAND_TABLE_H_
