#include "launcher/system/progress.h"

#include <sstream>

#include "absl/strings/str_split.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

// 100 steps of 64 samples, each taking an eighth of a second.
std::string Show(int (*columns)()) {
  std::ostringstream out;
  {
    Progress progress(out, columns, 100);
    for (int64_t step = 1; step <= 100; ++step) {
      progress.AddStep({.step = step, .epoch = 1, .loss = 0.5, .samples = 64}, 0.125);
      if (step == 50) progress.PrintLine("halfway");
    }
  }
  return out.str();
}

TEST(Progress, PrintsAPlainLineEveryFewSecondsOffATerminal) {
  EXPECT_EQ(Show([] { return 0; }),
            "step 1/100  epoch 1  loss 0.5000  512 samples/s  0:12 left\n"
            "step 41/100  epoch 1  loss 0.5000  512 samples/s  0:07 left\n"
            "halfway\n"
            "step 81/100  epoch 1  loss 0.5000  512 samples/s  0:02 left\n"
            "step 100/100  epoch 1  loss 0.5000  512 samples/s  0:00 left\n");
}

TEST(Progress, SoonForgetsTheFirstLossesOfAShortRun) {
  std::ostringstream out;
  Progress progress(out, [] { return 0; }, 40);
  for (int64_t step = 1; step <= 40; ++step)
    progress.AddStep({.step = step, .epoch = 1, .loss = step < 10 ? 3 : 0.005, .samples = 1}, 1);
  EXPECT_TRUE(Mentions(out.str(), {"step 31/40  epoch 1  loss 0.0050"}));
}

TEST(Progress, RedrawsOneBarOnATerminal) {
  const std::string shown = Show([] { return 79; });
  EXPECT_EQ(std::ranges::count(shown, '\n'), 2);
  EXPECT_TRUE(Mentions(shown, {"\r\x1b[Khalfway\n\r\x1b[K[########........] step 50/100",
                               "[###############] step 100/100"}));
}

TEST(Progress, KeepsItsFiguresAndNeverWrapsOnANarrowTerminal) {
  for (const std::string_view line : absl::StrSplit(Show([] { return 45; }), "\r\x1b[K")) {
    EXPECT_LT(line.substr(0, line.find('\n')).size(), 45);
    if (line.empty() || line.starts_with("halfway")) continue;
    EXPECT_TRUE(Mentions(line, {"loss", "samples/s", "left"}));
  }
}

}  // namespace
}  // namespace lockstep::test
