#include "launcher/cli/bash_completion.h"

#include "absl/strings/str_replace.h"

namespace lockstep {
namespace {

// Completions are a list of words, or one of these two, which leave file names to bash itself.
constexpr const char* kFiles = "/files";
constexpr const char* kFolders = "/folders";

constexpr const char* kScript = R"sh(# shellcheck shell=bash
# Completion for lockstep, from `lockstep completion bash`.
_lockstep() {
  local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} offer='' flags=''
  # Bash splits --flag=value into three words.
  if [[ $word == = ]]; then
    word=
  elif [[ $before == = ]]; then
    before=${COMP_WORDS[COMP_CWORD - 2]}
  fi
  if ((COMP_CWORD == 1)); then
    offer=@FIRST@
  else
    case "${COMP_WORDS[1]} $before" in
@CASES@    esac
  fi
  if [[ -n $flags && ($word == -* || -z $offer) ]]; then offer=$flags; fi
  case $offer in
    /files) compopt -o default ;;
    /folders) compopt -o dirnames ;;
    *) mapfile -t COMPREPLY < <(compgen -W "$offer" -- "$word") ;;
  esac
  if [[ ${COMPREPLY[0]-} == *= ]]; then compopt -o nospace; fi
}
complete -F _lockstep lockstep
)sh";

std::string Quoted(const Strings& words) {
  return absl::StrCat("'", absl::StrJoin(words, " "), "'");
}

Strings SpellingsOf(const CLI::Option& option) {
  Strings spellings;
  for (const std::string& name : option.get_snames()) spellings.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) spellings.push_back("--" + name);
  return spellings;
}

Strings FlagsOf(const CLI::App& parser) {
  Strings flags;
  for (const CLI::Option* option : parser.get_options()) {
    std::ranges::copy(SpellingsOf(*option), std::back_inserter(flags));
  }
  return flags;
}

Strings CompletionsFor(const Command& command, const CLI::Option& option) {
  if (command.completions.contains(&option)) return command.completions.at(&option)();
  const std::string name = option.get_positional() ? option.get_name() : option.get_option_text();
  if (name.ends_with("DIR")) return {kFolders};
  if (name == "FILE" || name == "PATH" || name == "JOB") return {kFiles};
  return {};
}

// Gives a shell case for each flag that takes a value, and then one for every other position.
std::string CasesOf(const Command& command) {
  const std::string& name = command.parser.get_name();
  std::string cases;
  Strings argument;
  for (const CLI::Option* option : std::as_const(command.parser).get_options()) {
    if (option->get_positional()) {
      argument = CompletionsFor(command, *option);
    } else if (option->get_items_expected_max() > 0) {
      Strings patterns;
      for (const std::string& flag : SpellingsOf(*option)) patterns.push_back(Quoted({name, flag}));
      absl::StrAppend(&cases, "      ", absl::StrJoin(patterns, " | "),
                      ") offer=", Quoted(CompletionsFor(command, *option)), " ;;\n");
    }
  }
  return absl::StrCat(cases, "      '", name, " '*) offer=", Quoted(argument),
                      " flags=", Quoted(FlagsOf(command.parser)), " ;;\n");
}

}  // namespace

std::string BashCompletion(const CommandTable& table) {
  Strings first = FlagsOf(table.parser);
  std::string cases;
  for (const Command& command : table.commands) {
    if (command.is_hidden()) continue;
    first.push_back(command.parser.get_name());
    cases += CasesOf(command);
  }
  return absl::StrReplaceAll(kScript, {{"@FIRST@", Quoted(first)}, {"@CASES@", cases}});
}

}  // namespace lockstep
