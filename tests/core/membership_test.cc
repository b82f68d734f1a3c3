// Membership, with time under the test's control.

#include "core/cluster/membership.h"

#include "core/base/fault.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

Member Worker(int local_rank, int incarnation = 0) {
  return {{"a", local_rank}, 100 + local_rank + 10 * incarnation, "cpu", incarnation};
}

class Workers : public testing::Test {
 protected:
  void Form(int min_ranks = 1, int max_restarts = 0) {
    job_ = Membership({3, min_ranks, max_restarts}, now_);
    for (int local_rank = 0; local_rank < 3; ++local_rank) Join(Worker(local_rank));
    Decisions();
  }

  void Join(const Member& member, const absl::Status& reason = absl::OkStatus()) {
    Must(job_.Join(member, job_.generation(), reason, now_));
  }

  void Kill(const Member& member) {
    job_.Exited(member, "was killed", /*would_repeat=*/false, now_);
  }

  // Lets time pass, with heartbeats from the given local ranks.
  void Pass(absl::Duration time, const std::vector<int>& beating) {
    for (const Instant end = now_ + time; now_ < end;) {
      now_ += absl::Milliseconds(100);
      for (const int local_rank : beating)
        job_.Heartbeat(Worker(local_rank), 7, now_).IgnoreError();
      job_.Tick(now_);
    }
  }

  static Arrival At(const std::string& name, int64_t sequence = 1, int local_rank = 0) {
    return {1, 0, sequence, name, absl::StrCat("from ", local_rank), absl::Seconds(30)};
  }
  absl::Status Arrive(int local_rank, const std::string& name, int64_t sequence = 1) {
    return job_.Arrive(Worker(local_rank), At(name, sequence, local_rank), now_);
  }

  // Returns the decisions since the last call, in words.
  Strings Decisions() {
    Strings words;
    for (const Decision& next : job_.TakeDecisions()) {
      std::string& text = words.emplace_back();
      if (const auto* formed = std::get_if<decision::Formed>(&next.what)) {
        text = "form";
        for (const Member& member : formed->members) absl::StrAppend(&text, " ", member.pid);
      } else if (const auto* evict = std::get_if<decision::Evict>(&next.what)) {
        text = absl::StrCat("evict ", evict->member.pid);
      } else if (const auto* start = std::get_if<decision::Start>(&next.what)) {
        text = absl::StrCat("start ", start->member.id.local_rank, "/", start->member.incarnation);
      } else {
        text = std::get<decision::Survived>(next.what).failure.status.message();
      }
    }
    return words;
  }

  Assignment AssignmentOf(const Member& member) {
    return Must(job_.AssignmentOf(member, 0)).value();
  }
  Failure FinalFailure() const { return job_.ending().value().failure.value(); }

  Instant now_;
  Membership job_{{.ranks = 3}, now_};
};

TEST_F(Workers, ThatAreTooFewSaveTheirShardsOnceAndThenWait) {
  job_ = Membership({.ranks = 3, .min_ranks = 3, .max_restarts = 1, .saves_before_waiting = true},
                    now_);
  for (int local_rank = 0; local_rank < 3; ++local_rank) Join(Worker(local_rank));
  Kill(Worker(1));
  for (int attempt = 0; attempt < 2; ++attempt) {
    for (const int local_rank : {0, 2}) Join(Worker(local_rank));
    EXPECT_EQ(job_.generation(), 2);
    if (attempt == 0) {
      EXPECT_TRUE(AssignmentOf(Worker(0)).must_wait);
    }
  }
  Join(Worker(1, 1));
  EXPECT_EQ(AssignmentOf(Worker(0)).size, 3);
  EXPECT_FALSE(AssignmentOf(Worker(0)).must_wait);
}

TEST_F(Workers, RanksFollowHostAndLocalRankWhateverTheOrderOfJoining) {
  for (const Member& member : {Member{{"b", 0}, 1}, {{"a", 1}, 2}, {{"a", 1}, 2}}) Join(member);
  EXPECT_EQ(job_.generation(), 0);
  EXPECT_TRUE(absl::IsAlreadyExists(job_.Heartbeat({{"a", 1}, 9}, 0, now_)));
  Join({{"a", 0}, 3});
  EXPECT_THAT(Decisions(), ElementsAre("form 3 2 1"));
  EXPECT_TRUE(absl::IsResourceExhausted(
      job_.Leave({{"c", 0}, 4}, absl::InternalError("a stranger's"), now_)));
  EXPECT_OK(job_.HealthOf(1));
}

TEST_F(Workers, FailsIfWorkersNeverJoin) {
  Join(Worker(0));
  Pass(absl::Seconds(119), {0});
  EXPECT_FALSE(job_.ending());
  Pass(absl::Seconds(2), {0});
  EXPECT_TRUE(FailsWith(FinalFailure().status, {"only 1 of 3 workers joined"}));
}

// Each worker is expected, as under a launcher, and one hangs before its first call.
TEST_F(Workers, AWorkerThatIsStuckAtStartUpIsNamedAndEvictedAtItsDeadline) {
  job_ = Membership({.ranks = 0, .min_ranks = 3}, now_);
  for (int local_rank = 0; local_rank < 3; ++local_rank)
    job_.Expect({.id = {"a", local_rank}}, now_);
  Join(Worker(0));
  Join(Worker(2));
  Pass(absl::Seconds(119), {0, 2});
  EXPECT_THAT(Decisions(), ElementsAre());
  Pass(absl::Seconds(2), {0, 2});
  EXPECT_THAT(Decisions(), ElementsAre("evict 0", HasSubstr("worker 1 (on a) did not join in 2m"),
                                       "form 100 102"));
  EXPECT_TRUE(AssignmentOf(Worker(0)).must_stop);
}

TEST_F(Workers, AWorkerThatDiesAtStartUpIsReplacedOrDoneWithout) {
  job_ = Membership({3, 1, 1}, now_);
  Join(Worker(0));
  Kill(Worker(1));
  Kill(Worker(2));
  Join(Worker(1, 1));
  EXPECT_THAT(Decisions(), ElementsAre("start 1/1", HasSubstr("at start-up, worker 1"),
                                       HasSubstr("worker 2"), "form 100 111"));
}

TEST_F(Workers, ASilentRankIsEvictedButASlowOneIsNot) {
  Form(1, 1);
  Pass(absl::Minutes(30), {0, 1, 2});
  Pass(absl::Seconds(9), {0, 2});
  EXPECT_OK(job_.HealthOf(1));
  Pass(absl::Seconds(2), {0, 2});
  EXPECT_TRUE(
      FailsWith(job_.HealthOf(1), {"at step 7", "rank 1 (pid 101", "no heartbeat for 10s"}));
  Join(Worker(0));
  Join(Worker(2));
  EXPECT_THAT(Decisions(), ElementsAre("evict 101", HasSubstr("no heartbeat"), "form 100 102"));

  // The evicted worker wakes, and can do nothing. Its replacement starts only once it is dead.
  EXPECT_TRUE(absl::IsNotFound(job_.Join(Worker(1), 1, absl::OkStatus(), now_)));
  EXPECT_TRUE(absl::IsNotFound(job_.Leave(Worker(1), absl::InternalError("confused"), now_)));
  EXPECT_OK(job_.HealthOf(2));
  Kill(Worker(1));
  EXPECT_THAT(Decisions(), ElementsAre("start 1/1"));
}

TEST_F(Workers, ARankThatNeverRejoinsIsEvictedThoughItsHeartBeats) {
  Form();
  Kill(Worker(0));
  Join(Worker(1));
  Pass(absl::Minutes(11), {1, 2});
  EXPECT_THAT(Decisions(), ElementsAre("evict 102", HasSubstr("was killed"),
                                       HasSubstr("did not join in 10m"), "form 101"));
}

TEST_F(Workers, HoldersThatAreAllSilentAreAwaitedAndSoIsTheirBarrier) {
  Form();
  Pass(absl::Seconds(1), {0, 1, 2});
  ASSERT_OK(Arrive(0, "x"));
  Pass(absl::Seconds(9), {});
  EXPECT_FALSE(job_.SilenceOfHolders());
  Pass(absl::Hours(1), {});
  EXPECT_THAT(job_.SilenceOfHolders().value().ranks, ElementsAre(0, 1, 2));
  Pass(absl::Seconds(3), {0});  // They need not wake at the same moment.
  EXPECT_OK(job_.HealthOf(1));
  Pass(absl::Seconds(3), {0, 1});
  EXPECT_THAT(Decisions(), ElementsAre("evict 102"));
}

TEST_F(Workers, TheLastHolderIsAwaitedUntilTheJobIsAskedToStop) {
  for (const std::vector<int>& beating : {std::vector<int>(), {2}}) {  // It is frozen, or stuck.
    Form();
    Pass(absl::Seconds(1), {0, 1, 2});
    Kill(Worker(0));
    Kill(Worker(1));
    Pass(absl::Hours(1), beating);
    EXPECT_THAT(Decisions(), ElementsAre());
    job_.Stop(now_);
    Pass(absl::Seconds(9), beating);
    EXPECT_FALSE(job_.ending());
    Pass(absl::Seconds(7), beating);
    EXPECT_TRUE(FailsWith(FinalFailure().status, {"rank 2", "no rank is left"}));
  }
}

// Hosts a to d have one worker each, and b serves the coordinator.
class WorkersWithCutLinks : public Workers {
 protected:
  WorkersWithCutLinks() {
    job_ = Membership({.ranks = 4, .server_host = "b"}, now_);
    for (const char host : hosts_) Join(On(host));
  }

  static Member On(char host) { return {{std::string(1, host)}, host}; }

  // Gives the host that is left out.
  std::string Cut(char one, char other) {
    const std::vector ranks = {static_cast<int>(hosts_.find(one)),
                               static_cast<int>(hosts_.find(other))};
    const absl::Status cut = AsFault(fault::kCutLink, absl::UnavailableError("no answer"), ranks);
    for (const char host : hosts_)
      Join(On(host), host == other ? cut : absl::UnavailableError("lost"));
    const std::vector<LeftOut> left_out = job_.TakeLeftOut();
    if (left_out.empty()) return "";
    std::erase(hosts_, left_out.front().host.front());
    return left_out.front().host;
  }

  std::string hosts_ = "abcd";
};

TEST_F(WorkersWithCutLinks, TheHostWithMoreCutsOrElseTheLaterIsLeftOut) {
  EXPECT_EQ(Cut('a', 'd'), "d");
  EXPECT_EQ(Cut('a', 'c'), "a");
  EXPECT_OK(job_.HealthOf(3));
}

TEST_F(WorkersWithCutLinks, TheServerAndTheLastHolderStay) {
  EXPECT_EQ(Cut('a', 'b'), "a");
  Must(job_.Heartbeat(On('d'), 7, now_));
  EXPECT_EQ(Cut('c', 'd'), "c");
  EXPECT_EQ(Cut('b', 'd'), "");
  EXPECT_TRUE(FailsWith(FinalFailure().status, {"the link between b and d is cut: no answer"}));
  EXPECT_TRUE(LeavesStateSound(FinalFailure().kind, FinalFailure().status));
}

TEST_F(Workers, ABarrierThatTimesOutEndsTheJobButLetsItsRanksSaveAlone) {
  Form();
  ASSERT_OK(Arrive(0, "x"));
  Pass(absl::Seconds(31), {0, 1, 2});
  EXPECT_TRUE(FailsWith(FinalFailure().status, {"ranks 1, 2 did not reach barrier 'x'"}));
  EXPECT_TRUE(LeavesStateSound(FinalFailure().kind, FinalFailure().status));
}

TEST_F(Workers, SurvivorsGoOnAtOnceAndTakeTheReplacementInLater) {
  Form(1, 1);
  Join(Worker(1), absl::UnavailableError("lost a peer"));
  Kill(Worker(0));
  Join(Worker(2), absl::UnavailableError("lost a peer"));
  EXPECT_THAT(Decisions(), ElementsAre("start 0/1", HasSubstr("rank 0 (pid 100 on a) was killed"),
                                       "form 101 102"));
  EXPECT_FALSE(job_.newcomer_waits());
  Join(Worker(0, 1));
  EXPECT_TRUE(job_.newcomer_waits());
  EXPECT_OK(job_.HealthOf(2));
  Join(Worker(1));
  Join(Worker(2));
  EXPECT_THAT(Decisions(), ElementsAre("form 110 101 102"));
}

TEST_F(Workers, TooFewRanksWaitForAReplacementOrElseStop) {
  Form(3, 1);
  Kill(Worker(2));
  Join(Worker(0));
  Join(Worker(1));
  EXPECT_EQ(job_.generation(), 1);
  Join(Worker(2, 1));
  EXPECT_FALSE(AssignmentOf(Worker(0)).must_stop);
  Kill(Worker(2, 1));
  Join(Worker(0));
  Join(Worker(1));
  EXPECT_TRUE(AssignmentOf(Worker(0)).must_stop);
  Must(job_.Leave(Worker(0), absl::OkStatus(), now_));
  EXPECT_EQ(job_.ending().value().too_few_ranks, 2);
}

TEST_F(Workers, FailsWhenTheLastRankIsLost) {
  Form();
  for (const int local_rank : {0, 1, 2}) Kill(Worker(local_rank));
  EXPECT_TRUE(FailsWith(FinalFailure().status, {"rank 2", "no rank is left"}));
}

TEST_F(Workers, AnErrorThatWouldRepeatIsNotRetriedButSurvivorsSave) {
  Form(1, 5);
  Must(job_.Heartbeat(Worker(1), 41, now_));
  Must(job_.Leave(Worker(1), absl::ResourceExhaustedError("out of memory"), now_));
  Kill(Worker(1));
  Join(Worker(0));
  Join(Worker(2));
  EXPECT_THAT(Decisions(), ElementsAre("form 100 102"));
  EXPECT_TRUE(AssignmentOf(Worker(2)).must_stop);
  Must(job_.Leave(Worker(0), absl::OkStatus(), now_));
  EXPECT_EQ(FinalFailure().status.message(),
            "at step 41, rank 1 (pid 101 on a) failed: out of memory");
  EXPECT_THAT(FinalFailure().ranks, ElementsAre(1));
}

TEST_F(Workers, AChecksFindingEndsTheJobWithoutASaveAndBlamesNoneIfAllShareIt) {
  Form(1, 5);
  Must(job_.Heartbeat(Worker(1), 5, now_));
  for (const int local_rank : {1, 0, 2}) {
    Must(job_.Leave(Worker(local_rank), NonFinite("the loss is NaN"), now_));
    EXPECT_EQ(FinalFailure().kind, fault::kNonFinite);
  }
  EXPECT_EQ(FinalFailure().status.message(), "at step 5, the loss is NaN");
  EXPECT_FALSE(LeavesStateSound(FinalFailure().kind, FinalFailure().status));
}

TEST_F(Workers, GroupsThatKeepFailingWithNobodyLostEndTheJob) {
  Form();
  for (int attempt = 0; attempt < 3; ++attempt) {
    EXPECT_FALSE(job_.ending());
    for (const int local_rank : {2, 0, 1})
      Join(Worker(local_rank), absl::UnavailableError("cannot connect"));
  }
  EXPECT_TRUE(FailsWith(FinalFailure().status, {"rank 2", "cannot connect", "3 times"}));
}

TEST_F(Workers, APauseOfTheWholeJobLosesNobody) {
  Form();
  ASSERT_OK(Arrive(0, "x"));
  now_ += absl::Hours(1);
  Pass(absl::Seconds(1), {});
  EXPECT_OK(job_.HealthOf(1));
}

TEST_F(Workers, ABarrierOpensForAllAndMayBeRetried) {
  Form();
  for (const int local_rank : {2, 0, 0}) ASSERT_OK(Arrive(local_rank, "x"));
  EXPECT_EQ(job_.BarrierValues(At("x")), nullptr);
  for (const int local_rank : {1, 1}) ASSERT_OK(Arrive(local_rank, "x"));
  ASSERT_OK(Arrive(0, "y", 2));
  EXPECT_THAT(*job_.BarrierValues(At("x")), ElementsAre("from 0", "from 1", "from 2"));
  EXPECT_EQ(job_.BarrierValues(At("y", 2)), nullptr);
}

TEST_F(Workers, DifferentBarriersFailAtOnceWithBothNames) {
  Form();
  ASSERT_OK(Arrive(0, "save"));
  EXPECT_TRUE(
      FailsWith(Arrive(2, "eval"), {"rank 0 is in barrier 'save'", "rank 2 is in barrier 'eval'"}));
}

TEST_F(Workers, ABarrierFailsWhenARankThatItNeedsFinishes) {
  Form();
  ASSERT_OK(job_.Leave(Worker(1), absl::OkStatus(), now_));
  EXPECT_TRUE(FailsWith(Arrive(0, "x"), {"rank 1", "has finished"}));
}

}  // namespace
}  // namespace lockstep::test
