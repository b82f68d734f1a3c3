// The manual's commands and flags are the program's, and the reverse. Its links lead somewhere.

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "tests/launcher/manual.h"

namespace lockstep::test {
namespace {

using testing::Contains;

// Flags of other programs, which the manual names on their own.
const std::set<std::string> kOfOtherPrograms = {
    "--images",    "--seconds",        "--length", "--no-python",
    "--precision", "--peer-precision", "--rounds", "--samples_per_plugin",
    "-z"};

Strings FlagsIn(const std::string& code) {
  return FindAll(R"((?:^|[\s\[(`])(--[a-z][\w-]*|-[a-z]\b))", code);
}

// Those that it lists, and not those that its descriptions or examples mention.
Strings FlagsOfHelp(const std::string& help) {
  Strings flags;
  for (const std::string& start : FindAll(R"(\n {2,10}((?:-\w,? *)?(?:--[\w-]+)?))", help)) {
    std::ranges::copy(FlagsIn(start), std::back_inserter(flags));
  }
  return flags;
}

// Each line of commands, and each piece of code in the prose.
Strings CodeIn(const std::vector<Passage>& page) {
  Strings all;
  for (const Passage& passage : page) {
    const bool has_commands = passage.language == "sh" || passage.text.starts_with("lockstep ");
    const char* pattern = passage.is_code ? "([^\n#]+)(?:#.*)?" : "`([^`]+)`";
    if (passage.is_code && !has_commands) continue;
    for (const std::string& code : FindAll(pattern, passage.text)) {
      if (passage.language == "sh" && !absl::StrContains(code, "lockstep ")) continue;
      all.emplace_back(absl::StripAsciiWhitespace(code));
    }
  }
  return all;
}

// The anchors that GitHub gives the page's headings.
Strings AnchorsOf(const std::vector<Passage>& page) {
  Strings anchors;
  for (const Passage& passage : page) {
    if (passage.is_code) continue;
    for (const std::string& heading : FindAll("(?:^|\n)#+ (.+)", passage.text)) {
      std::string& anchor = anchors.emplace_back();
      for (const char c : absl::AsciiStrToLower(heading)) {
        if (c == ' ') anchor += '-';
        if (absl::ascii_isalnum(c) || c == '-' || c == '_') anchor += c;
      }
    }
  }
  return anchors;
}

TEST_F(Manual, EveryCommandAndFlagThatItMentionsExists) {
  std::map<std::string, Strings> flags_of;
  Strings any(kOfOtherPrograms.begin(), kOfOtherPrograms.end());
  for (const auto& [command, help] : HelpTexts()) {
    flags_of[command] = FlagsOfHelp(help);
    std::ranges::copy(flags_of[command], std::back_inserter(any));
  }
  int checked = 0;
  for (const auto& [path, page] : Pages()) {
    for (std::string code : CodeIn(page)) {
      SCOPED_TRACE(absl::StrCat(path, ": ", code));
      const Strings after_name = FindAll(R"((?:^|[\s(])lockstep\s+([a-z-][\s\S]*))", code);
      if (!after_name.empty()) code = after_name.front();
      const std::string first = code.substr(0, code.find_first_of(" \n"));
      const bool is_flag = code.starts_with('-') || code.starts_with("[-");
      if (!is_flag && !flags_of.contains(first)) {
        EXPECT_THAT(after_name, ElementsAre()) << "there is no such command";
        continue;
      }
      for (const std::string& flag : FlagsIn(code)) {
        EXPECT_THAT(is_flag ? any : flags_of[first], Contains(flag));
        ++checked;
      }
    }
  }
  EXPECT_GT(checked, 100);
}

TEST_F(Manual, EveryLinkBetweenItsPagesHasATarget) {
  const auto pages = Pages();
  int checked = 0;
  for (const auto& [path, page] : pages) {
    const std::filesystem::path folder = std::filesystem::path(path).parent_path();
    for (const Passage& passage : page) {
      if (passage.is_code) continue;
      for (const std::string& link : FindAll(R"(\]\(([^):]+)\))", passage.text)) {
        SCOPED_TRACE(absl::StrCat(path, ": ", link));
        const size_t mark = link.find('#');
        const std::string target =
            mark == 0 ? path : (folder / link.substr(0, mark)).lexically_normal().string();
        const bool is_page = target.starts_with("docs/") && target.ends_with(".md");
        if (!is_page) continue;
        ASSERT_TRUE(pages.contains(target));
        if (mark != std::string::npos) {
          EXPECT_THAT(AnchorsOf(pages.at(target)), Contains(link.substr(mark + 1)));
        }
        ++checked;
      }
    }
  }
  EXPECT_GT(checked, 50);
}

TEST_F(Manual, ThePageOfCommandsMentionsEveryCommandAndFlag) {
  const std::string page = ReadText(start_folder_ / "docs/commands.md");
  const Strings mentioned = FlagsIn(page);
  const auto texts = HelpTexts();
  ASSERT_GE(texts.size(), 13);
  for (const auto& [command, help] : texts) {
    EXPECT_TRUE(Mentions(page, {"lockstep " + command}));
    for (const std::string& flag : FlagsOfHelp(help)) {
      EXPECT_THAT(mentioned, Contains(flag)) << command;
    }
  }
}

}  // namespace
}  // namespace lockstep::test
