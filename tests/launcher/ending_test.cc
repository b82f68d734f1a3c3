#include "launcher/run/ending.h"

#include "core/base/fault.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

class RunEndings : public testing::Test {
 protected:
  Explanation Explain(const absl::StatusOr<Outcome>& outcome) const {
    return ExplainEnding(outcome, /*last_step=*/12, folder_, minimum_);
  }

  // Gives the exit status and the message.
  std::string Say(const absl::StatusOr<Outcome>& outcome) const {
    const Explanation ending = Explain(outcome);
    return absl::StrCat(static_cast<int>(ending.code), " ", ending.message);
  }

  const Outcome finished_ = {.ending = Ending{.finished = true}};
  const Outcome stopped_ = {.stop_signal = "SIGTERM", .ending = Ending()};
  const std::string saved_ = "; step 10 is saved in run/step-10, and --resume goes on from there";
  FolderState folder_ = {.is_kept_here = true, .saved_step = 10, .saved_path = "run/step-10"};
  JobMinimum minimum_;
};

TEST_F(RunEndings, ASavedModelMakesTheRunDoneWhateverFollows) {
  folder_.model = absl::OkStatus();
  EXPECT_EQ(Say(finished_), "0 ");
  EXPECT_EQ(Say(absl::UnavailableError("the coordinator is gone")), "0 ");
}

TEST_F(RunEndings, AMachineThatSavesNothingGoesByTheJob) {
  folder_ = {.is_in_cluster = true, .other_keeper = "b"};
  EXPECT_EQ(Say(finished_), "0 ");
  EXPECT_EQ(Say(stopped_), "75 stopped by SIGTERM; b keeps the run folder");
  EXPECT_EQ(Say(Invalid("run is taken")), "2 run is taken");
}

TEST_F(RunEndings, AModelThatWasNotSavedIsAFault) {
  folder_.model = absl::ResourceExhaustedError("the disk is full");
  EXPECT_EQ(Say(finished_), "1 the final model was not saved: the disk is full" + saved_);
  const std::optional<Failure> failure = Explain(finished_).failure;
  ASSERT_TRUE(failure);
  EXPECT_EQ(failure->kind, fault::kBadCheckpoint);
  EXPECT_EQ(failure->step, 12);

  folder_.model = NonFinite("a weight is NaN");
  EXPECT_EQ(Explain(finished_).failure.value().kind, fault::kNonFinite);
}

TEST_F(RunEndings, TheJobsFailureComesBeforeTheModels) {
  folder_.model = absl::ResourceExhaustedError("the disk is full");
  const Failure lost = {.kind = fault::kRankLost, .status = absl::UnavailableError("rank 1 died")};
  const Outcome failed = {.ending = Ending{.failure = lost}};
  EXPECT_EQ(Say(failed), "1 rank 1 died" + saved_);
  EXPECT_EQ(Explain(failed).failure.value().kind, fault::kRankLost);
}

TEST_F(RunEndings, AStopSaysWhatIsSaved) {
  EXPECT_EQ(Say(stopped_), "75 stopped by SIGTERM" + saved_);
  EXPECT_FALSE(Explain(stopped_).failure);
  EXPECT_EQ(Say(Outcome{.stop_signal = "SIGTERM", .ending = Ending(), .has_departed = true}),
            "75 left the job on SIGTERM" + saved_);
  folder_.saved_step.reset();
  EXPECT_EQ(Say(stopped_), "75 stopped by SIGTERM; this folder has no checkpoint");
  EXPECT_EQ(ExplainEnding(stopped_, /*last_step=*/0, folder_, minimum_).message,
            "stopped by SIGTERM before the first step");
  folder_.is_as_found = true;
  EXPECT_EQ(Say(stopped_),
            "75 stopped by SIGTERM before its first step; the earlier run is unchanged, so repeat "
            "this command");
}

TEST_F(RunEndings, AStopThatDoesNotSaveIsAFailure) {
  EXPECT_EQ(Say(Outcome{.stop_signal = "SIGINT"}),
            "1 stopped by a second SIGINT after step 12, without saving" + saved_);
  folder_.checkpoint = absl::ResourceExhaustedError("the disk is full");
  EXPECT_EQ(Say(stopped_), "1 stopped by SIGTERM, but could not save: the disk is full" + saved_);
}

TEST_F(RunEndings, GivingUpIsAFailureIfTheSameCommandWouldNotFindTheState) {
  const absl::Status gave_up = absl::CancelledError("gave up");
  folder_.checkpoint = absl::ResourceExhaustedError("the disk is full");
  EXPECT_EQ(Say(gave_up), "1 gave up, but could not save: the disk is full" + saved_);
  folder_.checkpoint = absl::OkStatus();
  folder_.is_rescued = true;
  EXPECT_EQ(Say(gave_up), "1 gave up" + saved_);
}

TEST_F(RunEndings, TooFewRanksNamesTheLimit) {
  const Outcome shrunk = {.ending = Ending{.too_few_ranks = 2}};
  const std::string start = "75 stopped with 2 ranks left, ";
  minimum_ = {.ranks = 3, .machines = 2};
  EXPECT_EQ(Say(shrunk), start + "fewer than cluster.min_ranks (3)" + saved_);
  minimum_.ranks = 2;
  EXPECT_EQ(Say(shrunk), start + "on fewer machines than the 2 of --nodes" + saved_);
  minimum_.outlives_ranks = false;
  EXPECT_EQ(Say(shrunk), start + "as MPI cannot go on without the others" + saved_);
}

TEST_F(RunEndings, OnlyGivingUpOnTheCoordinatorIsAStopAmongTheLaunchersErrors) {
  EXPECT_EQ(Say(absl::CancelledError("gave up")), "75 gave up" + saved_);
  EXPECT_EQ(Say(Invalid("cannot remove it")), "1 cannot remove it" + saved_);
}

}  // namespace
}  // namespace lockstep::test
