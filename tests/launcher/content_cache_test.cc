#include "launcher/python/content_cache.h"

#include <unistd.h>

#include "core/base/hash.h"
#include "tests/support/changes.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class ContentCache : public Scenario {
 protected:
  ContentCache() { SetVariable("LOCKSTEP_CACHE", "cache"); }

  // Gives what is cached for one key, or else `computed`.
  static std::string Fetch(const std::string& computed, uint64_t key = 1) {
    std::string result;
    const auto compute = [&] {
      WriteText("computed", computed);
      return MapForReading("computed");
    };
    Must(WriteCached(key, compute, [&](std::string_view bytes) {
      result += bytes;
      return absl::OkStatus();
    }));
    return result;
  }
};

TEST_F(ContentCache, AFolderIsFilledAgainOnlyAfterDamageOrFailure) {
  const auto fetch = [](const std::string& text) {
    return CachedFolder(1, [&](const std::filesystem::path& folder) {
      WriteText(folder / "file", text);
      return text == "half" ? Invalid("it failed") : absl::OkStatus();
    });
  };
  EXPECT_TRUE(FailsWith(fetch("half").status(), {"it failed"}));
  const std::filesystem::path file = Must(fetch("first")) / "file";
  EXPECT_EQ(ReadText(Must(fetch("second")) / "file"), "first");
  WriteText(file, "fir5t");
  EXPECT_EQ(ReadText(Must(fetch("third")) / "file"), "third");
}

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

TEST_F(ContentCache, AnEntryThatIsDamagedOrIsOfAnotherKeyIsComputedAgain) {
  const std::string entry = "cache/prepared/" + FormatHash(1);
  Fetch("first");
  FlipLastByte(entry);
  EXPECT_EQ(Fetch("second"), "second");
  Truncate(entry, 5);
  EXPECT_EQ(Fetch("third"), "third");
  std::filesystem::copy_file(entry, "cache/prepared/" + FormatHash(2));
  EXPECT_EQ(Fetch("fourth", /*key=*/2), "fourth");
}

TEST_F(ContentCache, AnEntryThatChangesOnceItIsVerifiedIsNotUsed) {
  Fetch(std::string(100'000, 'a'));
  const auto compute = [] { return MapForReading("computed"); };
  const absl::Status status = WriteCached(/*key=*/1, compute, [](std::string_view) {
    Truncate("cache/prepared/" + FormatHash(1), 0);
    return absl::OkStatus();
  });
  EXPECT_TRUE(FailsWith(status, {"cache/prepared/" + FormatHash(1), "run the command again"}));
  EXPECT_EQ(Fetch("again"), "again");
}

TEST_F(ContentCache, AnotherUsersFolderIsNotUsed) {
  Fetch("theirs");
  if (chown("cache/prepared", geteuid() + 1, getegid()) != 0) GTEST_SKIP() << "It needs root.";
  EXPECT_EQ(Fetch("ours"), "ours");
}

}  // namespace
}  // namespace lockstep::test
