// tests/text/hub_check.py has the tests that need huggingface_hub.

#include "launcher/job_file/hub_name.h"

#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

constexpr const char* kCommit = "0123456789abcdef0123456789abcdef01234567";

TEST(HubName, ReadsBackWhatItWrites) {
  for (const std::string name : {"gpt2", "Qwen/Qwen2.5-0.5B", "a_b/c@v1.0", "a/b@refs/pr/7"}) {
    EXPECT_EQ(HubName::Parse(name).value_or(HubName()).Format(), name);
    EXPECT_FALSE(HubName::ParsePinned(name)) << name;
    const std::string pinned = absl::StrCat(name, "@", kCommit);
    const HubName parsed = HubName::ParsePinned(pinned).value_or(HubName());
    EXPECT_EQ(parsed.Format(), pinned);
    EXPECT_EQ(HubName::OfFolder(parsed.Folder()).value_or(HubName()).Format(),
              absl::StrCat(name.substr(0, name.find('@')), "@", kCommit));
  }
  EXPECT_EQ(HubName::Parse("a/b@main").value_or(HubName()).Format(), "a/b");
}

TEST(HubName, PathsAreNoNames) {
  for (const char* text : {"", ".", "./a", "../a", "/a", "a/", "a/b/c", "~/a", "a b", "a--b", "a@",
                           "a@../b", "a@b@c", "@b", "zoë"}) {
    EXPECT_FALSE(HubName::Parse(text)) << text;
  }
  EXPECT_FALSE(HubName::OfFolder("/data/smollm2"));
  EXPECT_FALSE(HubName::OfFolder(absl::StrCat("/data/a/snapshots/", kCommit)));
}

}  // namespace
}  // namespace lockstep::test
