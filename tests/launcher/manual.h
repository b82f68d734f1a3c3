// Reads the manual: the README, the pages under docs/, and each command's --help.

#ifndef LOCKSTEP_TESTS_LAUNCHER_MANUAL_H_
#define LOCKSTEP_TESTS_LAUNCHER_MANUAL_H_

#include <map>

#include "tests/support/scenario.h"

namespace lockstep::test {

// A page alternates between prose and fenced code.
struct Passage {
  bool is_code = false;
  std::string language;
  std::string text;
};

class Manual : public Scenario {
 protected:
  std::map<std::string, std::vector<Passage>> Pages() const;  // By path.
  // By the command's name. The program's own is under "".
  std::map<std::string, std::string> HelpTexts() const;
};

// What the first group of `pattern` matches, each time.
Strings FindAll(const std::string& pattern, const std::string& text);

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_LAUNCHER_MANUAL_H_
