#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

using UnusedAliases = InTempFolder;

TEST_F(UnusedAliases, AreNamedByLineAndUsedOnesPass) {
  const auto check = [&](const std::string& code) {
    WriteText("a.cc", code);
    return Process({start_folder_ / "external/env/python",
                    start_folder_ / "tools/unused_aliases.py", "a.cc"})
        .Wait();
  };
  const std::string aliases = "using std::swap;\nnamespace fs = std::filesystem;\n";
  EXPECT_EQ(check(aliases + "void F(fs::path a) { swap(a, a); }\n").code, 0);
  const Result unused = check(aliases + "// Neither swap nor fs.\n");
  EXPECT_EQ(unused.code, 1);
  EXPECT_TRUE(Mentions(unused.out, {"a.cc:1: 'swap'", "a.cc:2: 'fs'"}));
}

}  // namespace
}  // namespace lockstep::test
