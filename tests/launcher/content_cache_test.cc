#include "launcher/python/content_cache.h"

#include <unistd.h>

#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class ContentCache : public Scenario {
 protected:
  ContentCache() { SetVariable("LOCKSTEP_CACHE", "cache"); }

  // Gives what is cached for one key, or else `computed`.
  static std::string Fetch(const std::string& computed) {
    std::string result;
    const auto compute = [&] {
      WriteText("computed", computed);
      return MapForReading("computed");
    };
    Must(WriteCached(/*key=*/1, compute, [&](std::string_view bytes) {
      result += bytes;
      return absl::OkStatus();
    }));
    return result;
  }
};

TEST_F(ContentCache, AFolderThatOthersMayWriteIsNotUsed) {
  using std::filesystem::perms;
  Fetch("first");
  EXPECT_EQ(Fetch("second"), "first");
  std::filesystem::permissions("cache/prepared", perms::owner_all | perms::group_all);
  EXPECT_EQ(Fetch("third"), "third");
  std::filesystem::remove_all("cache/prepared");  // As the note advises.
  Fetch("fourth");
  EXPECT_EQ(Fetch("fifth"), "fourth");
}

TEST_F(ContentCache, AnotherUsersFolderIsNotUsed) {
  Fetch("theirs");
  if (chown("cache/prepared", geteuid() + 1, getegid()) != 0) GTEST_SKIP() << "It needs root.";
  EXPECT_EQ(Fetch("ours"), "ours");
}

}  // namespace
}  // namespace lockstep::test
