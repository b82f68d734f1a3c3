#include "core/state/checkpoint_directory.h"

#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

TEST(CheckpointDirectoryTest, AFolderThatCannotBeListedDoesNotPassForCleared) {
  const std::filesystem::path loop = std::filesystem::path(testing::TempDir()) / "checkpoint-loop";
  std::filesystem::remove(loop);
  EXPECT_TRUE(CheckpointDirectory(loop).Clear().ok());
  std::filesystem::create_symlink(loop, loop);
  EXPECT_THAT(CheckpointDirectory(loop).Clear().message(), testing::HasSubstr("cannot list"));
  std::filesystem::remove(loop);
}

}  // namespace
}  // namespace lockstep::test
