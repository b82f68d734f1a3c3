#include "launcher/system/cores.h"

#include <filesystem>

#include "tests/support/files.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Cores : public InTempFolder {};

// As Linux often numbers them: the sockets take turns, and second hardware threads come last.
TEST_F(Cores, ARankKeepsToANodeAndToWholeCores) {
  std::vector<int> all;
  for (int core = 0; core < 8; ++core) {
    const std::string folder = absl::StrCat("sys/devices/system/cpu/cpu", core);
    std::filesystem::create_directories(folder + "/topology");
    std::filesystem::create_directories(absl::StrCat(folder, "/node", core % 2));
    WriteText(folder + "/topology/core_id", absl::StrCat(core / 2 % 2, "\n"));
    all.push_back(core);
  }
  EXPECT_THAT(DivideCores(all, 2, 1, "."),
              ElementsAre(ElementsAre(0, 4, 2, 6), ElementsAre(1, 5, 3, 7)));
  EXPECT_THAT(DivideCores(all, 4, 2, "."), ElementsAre(ElementsAre(0, 4), ElementsAre(2, 6),
                                                       ElementsAre(1, 5), ElementsAre(3, 7)));
}

TEST_F(Cores, AreDividedOnlyIfTheyAreAlikeAndEveryThreadGetsOne) {
  EXPECT_THAT(DivideCores({3, 9, 5}, 2, 1, "."), ElementsAre(ElementsAre(3, 5), ElementsAre(9)));
  EXPECT_THAT(DivideCores({3, 9, 5}, 2, 2, "."), IsEmpty());
  std::filesystem::create_directories("sys/devices/cpu_atom");
  EXPECT_THAT(DivideCores({3, 9, 5}, 2, 1, "."), IsEmpty());
}

TEST_F(Cores, TasksThatShareALimitDivideIt) {
  for (const bool may_bind : {false, true}) {
    EXPECT_EQ(CoresPerTask({.mask = 64, .cpuset = 64}, 8, may_bind), 8);
    EXPECT_EQ(CoresPerTask({.mask = 64, .cpuset = 64, .quota = 8}, 8, may_bind), 1);
    EXPECT_EQ(CoresPerTask({.mask = 8, .cpuset = 8}, 2, may_bind), 4);
    EXPECT_EQ(CoresPerTask({.mask = 8, .cpuset = 8, .quota = 0}, 2, may_bind), 1);
    EXPECT_EQ(CoresPerTask({.mask = 8, .cpuset = 64, .quota = 6}, 1, may_bind), 6);
  }
  // As under taskset.
  EXPECT_EQ(CoresPerTask({.mask = 8, .cpuset = 64}, 4, /*may_bind=*/false), 2);
}

TEST_F(Cores, ABoundTaskSharesItsMaskOnlyIfTheMasksMustOverlap) {
  EXPECT_EQ(CoresPerTask({.mask = 8, .cpuset = 64}, 4, /*may_bind=*/true), 8);
  // Each task is bound to one of two sockets.
  EXPECT_EQ(CoresPerTask({.mask = 32, .cpuset = 64}, 8, /*may_bind=*/true), 8);
}

TEST_F(Cores, ABoundProcessFindsItsCpusetAndStaysBound) {
  const std::vector<int> all = AllowedCores();
  const CoreBinding bound({all.back()});
  const CoreLimits limits = CoreLimits::OfThisProcess();
  EXPECT_EQ(limits.mask, 1);
  EXPECT_GE(limits.cpuset, std::ssize(all));
  EXPECT_THAT(AllowedCores(), ElementsAre(all.back()));
}

}  // namespace
}  // namespace lockstep::test
