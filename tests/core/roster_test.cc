// Roster and its three parts, with time under the test's control.

#include "core/cluster/roster.h"

#include "core/base/fault.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

Introduction Newcomer(const std::string& host, int min_machines = 2, int max_machines = 2) {
  return {{.host = host,
           .ranks = 2,
           .min_machines = min_machines,
           .max_machines = max_machines,
           .is_elastic = min_machines < max_machines}};
}

TEST(Admission, TheMachineWithTheMostProgressLeadsAndNodesFollowHostNames) {
  Introduction ahead = Newcomer("b");
  ahead.join_request.progress = 5;
  ahead.join_request.run = "stored";
  Admission admission(100, ahead.join_request);
  MachineTable machines = {{1, admission.Accept(ahead, Instant())}};
  EXPECT_FALSE(admission.CanStart(machines, absl::Seconds(3), absl::Hours(1)));
  EXPECT_EQ(admission.DescribeWait(machines), "1 of 2 machines has joined (b)");
  machines[2] = admission.Accept(Newcomer("a"), Instant());
  ASSERT_TRUE(admission.CanStart(machines, absl::Seconds(3), Instant()));
  admission.Start(machines, [] { return 0; });
  EXPECT_EQ(machines[2].node, 100);
  EXPECT_EQ(machines[1].node, 101);
  EXPECT_TRUE(admission.agreement() == (JobAgreement{102, "b", "", "stored", 2, 4, 4}));

  Introduction other_run = Newcomer("c");
  other_run.join_request.run = "other";
  EXPECT_TRUE(FailsWith(admission.Check(other_run, machines), {"on c holds another run", "on b"}));
  machines[3] = admission.Accept(Newcomer("c"), Instant());
  admission.AssignIfRoom(machines[3], machines);
  EXPECT_FALSE(machines[3].has_node());
  machines.erase(1);
  admission.AssignIfRoom(machines[3], machines);
  EXPECT_EQ(machines[3].node, 103);
}

TEST(Admission, AFactThatTheFirstMachineLacksIsTakenFromTheNext) {
  const auto with_data = [](const std::string& host, const std::string& value) {
    Introduction machine = Newcomer(host);
    machine.join_request.facts = {{"data", value}};
    return machine;
  };
  Admission admission(1, with_data("a", "").join_request);
  EXPECT_OK(admission.Check(with_data("c", "y"), {}));
  admission.Accept(with_data("b", "x"), Instant());
  EXPECT_TRUE(FailsWith(admission.Check(with_data("c", "y"), {}), {"data is y on c but x"}));
  EXPECT_TRUE(FailsWith(admission.Check(Newcomer("d"), {}), {"data is not set on d but x"}));
  EXPECT_THAT(admission.last_refusal(), HasSubstr("d was refused"));
}

// A machine that has rejoined from a group of four, with one worker on each of nodes 1 to 4.
MachineRecord Rejoined(int node) {
  MachineRecord machine = {.introduction = {.last_group = {.generation = 7}, .server = {"h4", 4}},
                           .latest = {.nonce = static_cast<uint64_t>(node), .round = {.number = 2}},
                           .node = node};
  std::vector<Member>& group = machine.introduction.last_group.members;
  for (int i = 1; i <= 4; ++i) group.push_back({{absl::StrCat("h", i), 0, i}, i});
  if (node <= 4) machine.latest.running = {group[node - 1]};
  return machine;
}

std::optional<RecalledJob> RecallWith(const std::vector<int>& nodes, bool has_waited,
                                      const std::string& server_host = "") {
  MachineTable machines;
  for (const int node : nodes) machines[node] = Rejoined(node);
  return CoordinatorRestart(server_host)
      .Recall(machines, {.max_ranks = 4}, /*max_machines=*/4, has_waited);
}

TEST(CoordinatorRestart, GoesOnAtOnceWithAllAndAfterAWaitWithAMajority) {
  EXPECT_FALSE(RecallWith({1, 2, 3, 4}, false).value().loss);
  EXPECT_FALSE(RecallWith({2, 3, 4}, false));
  EXPECT_TRUE(FailsWith(RecallWith({2, 3, 4}, true).value().loss.value().status,
                        {"h1 (rank 0) was lost while the coordinator was away"}));
  EXPECT_FALSE(RecallWith({1}, true));
}

TEST(CoordinatorRestart, ATieGoesToTheSideOfTheLowestRank) {
  EXPECT_TRUE(RecallWith({1, 4}, true));
  EXPECT_FALSE(RecallWith({2, 3}, true));
}

TEST(CoordinatorRestart, DoesNotWaitForTheLauncherWhosePortItHas) {
  EXPECT_THAT(RecallWith({1, 2, 3}, false, "h4").value().loss.value().ranks, ElementsAre(3));
  EXPECT_FALSE(RecallWith({1, 2, 3}, false, "elsewhere"));
}

std::vector<uint64_t> DroppedOf(const MachineTable& machines, int max_machines, int max_ranks) {
  return CoordinatorRestart("")
      .Recall(machines, {.max_ranks = max_ranks}, max_machines, /*has_waited=*/true)
      .value()
      .dropped;
}

TEST(CoordinatorRestart, NamesTheMachinesThatWereDroppedBefore) {
  MachineTable machines;
  for (int node = 1; node <= 7; ++node) machines[node] = Rejoined(node);
  machines[1].introduction.last_group.generation = 6;  // It is a member all the same.
  machines[5].introduction.last_group.generation = 6;
  machines[6].latest.round.number = 1;
  EXPECT_THAT(DroppedOf(machines, 9, 9), ElementsAre(5, 6));
}

// The earlier coordinator dropped a member and gave its place away, but formed no group after that.
TEST(CoordinatorRestart, KeepsNoMoreMachinesOrRanksThanTheJobHasRoomFor) {
  MachineTable machines;
  for (int node = 1; node <= 6; ++node) machines[node] = Rejoined(node);
  EXPECT_THAT(DroppedOf(machines, 5, 9), ElementsAre(6));
  EXPECT_THAT(DroppedOf(machines, 9, 4), ElementsAre(5, 6));
  machines.erase(2);
  EXPECT_THAT(DroppedOf(machines, 4, 4), ElementsAre(6));
}

TEST(Rounds, ARoundBeginsWhenAllAskAndItsEventsRepeatUntilAcknowledged) {
  Rounds rounds([] { return absl::UnixEpoch(); });
  MachineTable machines = {{1, {Newcomer("a"), {.round = {.number = 1}}, Instant(), /*node=*/1}},
                           {2, {Newcomer("b"), {}, Instant(), /*node=*/2}}};
  const auto reply = [&] {
    PollReply answer;
    rounds.Answer(machines[1], answer);
    return answer;
  };
  rounds.BeginNextIfAllAsk(machines, {.ranks = 0}, Instant());
  EXPECT_EQ(reply().waits_for, "other machines are still preparing");
  EXPECT_FALSE(reply().is_in_round);

  rounds.Lose(machines.extract(2).mapped(), "has left", Instant());
  rounds.BeginNextIfAllAsk(machines, {.ranks = 0}, Instant());
  rounds.Tick(machines, {}, Instant());
  EXPECT_TRUE(rounds.Includes(Member{.id = {"a", 0, 1}, .round = 1}));
  EXPECT_FALSE(rounds.Includes(Member{.id = {"b", 0, 2}, .round = 1}));
  EXPECT_TRUE(FailsWith(std::get<decision::Survived>(reply().events.at(0).what).failure.status,
                        {"machine b has left, so the job has fewer"}));
  machines[1].latest.events_received = reply().events_received;
  rounds.Apply(machines[1], Instant());
  EXPECT_TRUE(reply().events.empty());
}

Roster RosterThatSettlesIn(absl::Duration settling_time) {
  return Roster({.wall_clock = [] { return absl::UnixEpoch(); },
                 .random = [] { return 255; },
                 .settling_time = settling_time},
                /*first_node=*/1);
}

TEST(Roster, AnElasticJobWaitsForTheSettlingTime) {
  Roster roster = RosterThatSettlesIn(absl::Seconds(5));
  const PollRequest request = {.nonce = 1, .introduction = Newcomer("a", 1, 3)};
  EXPECT_EQ(Must(roster.Poll(request, Instant())).waits_for,
            "1 of at most 3 machines has joined (a)");
  EXPECT_FALSE(Must(roster.Poll(request, absl::Seconds(5))).assignment);
  const JobAgreement agreement =
      Must(roster.Poll(request, absl::Seconds(6))).assignment.value().agreement;
  EXPECT_EQ(agreement.run, "00000000000000ff");
  EXPECT_EQ(agreement.max_ranks, 24);
}

TEST(Roster, RefusesAMachineThatAsksForAnotherRoundAndASpareOnceTheJobEnds) {
  Roster roster = RosterThatSettlesIn(absl::Seconds(3));
  const auto poll = [&](uint64_t nonce, const std::string& round, int number) {
    return roster
        .Poll({.nonce = nonce,
               .introduction = Newcomer("a"),
               .round = {.name = round, .takes_newcomers = true, .number = number}},
              Instant())
        .status();
  };
  for (const uint64_t nonce : {1, 2}) ASSERT_OK(poll(nonce, "", 0));
  ASSERT_OK(poll(1, "train host", 1));
  EXPECT_TRUE(FailsWith(poll(2, "train nccl", 1), {"'train nccl' but the others 'train host'"}));

  ASSERT_OK(poll(3, "", 0));  // It waits until the job's machines are heard again.
  ASSERT_OK(
      roster.Poll({.nonce = 1, .round = {.name = "train host", .number = 1}}, absl::Seconds(1))
          .status());
  ASSERT_OK(poll(3, "", 0));
  ASSERT_OK(roster.round_state()->membership().Leave({{"a", 0, 1}}, absl::OkStatus(), Instant()));
  EXPECT_TRUE(FailsWith(poll(3, "", 0), {"the job has ended without this machine"}));
}

// A running job of machines that have one worker each, all of which hold the state.
class RunningJob : public testing::Test {
 protected:
  RunningJob() {
    for (const char* host : {"a", "b", "c"}) Arrive(host);
    Pass(absl::Seconds(1));
  }

  void Arrive(const std::string& host) {
    Introduction introduction = Newcomer(host, 3, 3);
    introduction.join_request.ranks = 1;
    machines_[host] = {.request = {.nonce = ++nonces_, .introduction = introduction}};
  }

  // Every machine polls, and its worker stays in a group. `trouble` ends the present one.
  void Pass(absl::Duration time, const absl::Status& trouble = absl::OkStatus()) {
    for (const Instant end = now_ + time; now_ < end;) {
      now_ += absl::Milliseconds(200);
      for (auto& [host, machine] : machines_) {
        machine.reply = Must(roster_.Poll(machine.request, now_));
        if (machine.reply.assignment)
          machine.request.round = {.min_ranks = 1, .takes_newcomers = true, .number = 1};
        if (!machine.reply.is_in_round) continue;
        const Member worker = {{host, 0, machine.reply.assignment->node}, 1};
        Membership& membership = roster_.round_state()->membership();
        const int64_t generation = membership.generation();
        Must(membership.Heartbeat(worker, machine.step, now_));
        if (!trouble.ok() || !membership.HealthOf(generation).ok() || membership.newcomer_waits() ||
            !Must(membership.AssignmentOf(worker, 0)))
          Must(membership.Join(worker, generation, trouble, now_));
      }
      roster_.Tick(now_);
    }
  }

  size_t GroupSize() const { return roster_.round_state()->group().size(); }

  struct Machine {
    PollRequest request;
    PollReply reply;
    int64_t step = 7;
  };

  Roster roster_ = RosterThatSettlesIn(absl::Seconds(3));
  std::map<std::string, Machine> machines_;
  uint64_t nonces_ = 0;
  Instant now_;
};

TEST_F(RunningJob, AMachineThatIsLeftOutWaitsLongerBeforeEachTry) {
  for (const int minutes : {1, 4, 16}) {
    ASSERT_EQ(GroupSize(), 3);
    Pass(absl::Milliseconds(200),
         AsFault(fault::kCutLink, absl::UnavailableError("no answer"), std::vector{1, 2}));
    Pass(absl::Seconds(1));
    EXPECT_TRUE(machines_["c"].reply.is_dropped);
    Arrive("c");
    Pass(absl::Minutes(minutes) - absl::Seconds(3));
    EXPECT_EQ(GroupSize(), 2);
    EXPECT_EQ(machines_["c"].reply.waits_for,
              absl::StrCat("the link between b and c is cut, so this machine is left out for ",
                           minutes, "m"));
    Pass(absl::Seconds(5));
  }
}

TEST_F(RunningJob, ASilentMachineWithTheLastStateIsAwaitedUntilItIsStartedAgain) {
  machines_.erase("c");
  Pass(absl::Seconds(12));
  ASSERT_EQ(GroupSize(), 2);
  Arrive("c");
  machines_["c"].step = 0;
  Pass(absl::Seconds(2));
  ASSERT_EQ(GroupSize(), 3);

  machines_.erase("a");
  machines_.erase("b");
  Pass(absl::Minutes(9));
  EXPECT_EQ(GroupSize(), 3);
  for (const char* host : {"a", "b"}) {
    Arrive(host);
    machines_[host].step = 0;
  }
  Pass(absl::Seconds(2));
  EXPECT_EQ(roster_.round_state()->group().front().id.host, "c");
}

}  // namespace
}  // namespace lockstep::test
