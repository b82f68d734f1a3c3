// Roster among simulated launchers, each with a real Poller and with workers. Messages are lost,
// late and repeated; machines fall silent, die, come late, have other facts or report cut links;
// and the coordinator pauses, restarts, or starts twice, once on each side of a partition.

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <memory>
#include <set>

#include "absl/strings/match.h"
#include "core/base/fault.h"
#include "core/cluster/poller.h"
#include "core/cluster/roster.h"
#include "tests/core/simulator.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

// How often each message or situation came up. It shows which branches the runs have reached.
using Marks = std::map<std::string, int>;

class JobSimulation : private Simulator {
 public:
  JobSimulation(uint64_t seed, Marks& marks) : Simulator(seed), marks_(marks) {
    const bool has_spare = Draw(3) == 0;
    const int ranks = 1 + Draw(2);
    hosts_.resize(max_machines_ + (has_spare ? 1 : 0));
    for (Host& host : hosts_) {
      host.name = absl::StrCat("host", &host - hosts_.data());
      host.ranks = is_elastic_ ? 1 + Draw(2) : ranks;
      host.start_at = Draw(5) == 0 ? UpTo(8000) : UpTo(500);
    }
    if (!is_served_) StartCoordinator(0);
  }

  // Failures go to GoogleTest.
  void Run() {
    while (now_ < absl::Seconds(25) && !testing::Test::HasFailure()) Advance();
    Heal();
    is_healed_ = true;
    EndPartition();
    for (Host& host : hosts_) {
      if (host.launcher != nullptr && host.launcher->data != "right") Kill(host);
    }
    // A job that has lost its majority must not go on, so it may have to be started again, once.
    for (const char* outcome : {"healed by itself", "healed by starting the job again"}) {
      for (const Instant end = now_ + 2 * kJoinTimeout;
           now_ < end && !testing::Test::HasFailure();) {
        Advance();
        if (!IsTraining()) continue;
        ++marks_[outcome];
        return;
      }
      for (Host& host : hosts_) Kill(host);
    }
    if (!testing::Test::HasFailure())
      ADD_FAILURE() << "the machines did not come to train together";
  }

 private:
  static constexpr absl::Duration kPeriod = absl::Milliseconds(200);  // Of ticks and of all calls.
  static constexpr absl::Duration kHeartbeatTimeout = absl::Seconds(2);
  static constexpr absl::Duration kCallTimeout = absl::Milliseconds(600);
  static constexpr absl::Duration kJoinTimeout = absl::Seconds(12);

  struct Worker {
    Member member;
    bool is_alive = true;
    int64_t generation = 0;
    bool is_in_group = false;
    absl::Status trouble;  // Why it has left its group.
  };

  // What the checks know about one round at one coordinator.
  struct RoundLog {
    std::vector<absl::Time> events;   // An event's time identifies it.
    std::map<int64_t, int64_t> next;  // The event that each node must receive next.
  };

  struct Coordinator {
    std::optional<Roster> roster;  // Empty once the process has died.
    Instant paused_until;
    std::map<int64_t, std::vector<int>> groups;  // The pids that machines told of, by generation.
    bool has_just_resumed = false;
    std::vector<int> resumed_group;
    const Coordinator* twin = nullptr;  // It runs on the other side of a partition.
  };

  // One launcher from its first poll to its exit. Joining again makes a new one.
  struct Launcher {
    uint64_t nonce;
    std::string data;  // Its one fact.
    Poller poller;
    Instant last_progress;
    bool is_alive = true;
    int64_t call = 0;       // The number of the latest call.
    int64_t delivered = 0;  // The latest call that has reached a coordinator.
    std::optional<Instant> call_deadline;
    std::optional<NodeAssignment> assignment;
    int round = 0;
    bool is_trial = false;
    bool has_started = false;
    int64_t generation = 0;  // Of the round's latest group that it has heard of.
    std::vector<Worker*> workers;
    std::vector<WorkerExit> exits;
  };

  struct Host {
    std::string name;
    int ranks = 1;
    int side = 0;  // Of the partition. It reaches only the coordinator on that side.
    Instant cut_off_until;
    Instant start_at;
    Launcher* launcher = nullptr;
  };

  bool Serves(const Host& host) const { return is_served_ && &host == hosts_.data(); }

  // The schedule.

  void Advance() {
    InjectFaults();
    for (Host& host : hosts_) {
      if (host.launcher == nullptr && now_ >= host.start_at) StartLauncher(host, /*job_id=*/0);
      if (host.launcher != nullptr) Act(host, *host.launcher);
    }
    for (int part = 0; part < 4; ++part) {
      now_ += kPeriod / 4;
      RunDueActions();
    }
    for (Coordinator* coordinator : serving_) {
      if (!IsUp(coordinator)) continue;
      coordinator->roster->Tick(now_);
      Observe(*coordinator);
    }
  }

  void InjectFaults() {
    for (Host& host : hosts_) {
      if (Fault(2 * calm_)) Kill(host);
      if (Fault(calm_)) host.cut_off_until = now_ + UpTo(5000);
    }
    if (Fault(calm_)) {  // The coordinator is cut off from all.
      for (Host& host : hosts_) host.cut_off_until = now_ + absl::Seconds(3) + UpTo(300);
    }
    if (Fault(calm_) && serving_[0] != nullptr) serving_[0]->paused_until = now_ + UpTo(3000);
    if (Fault(30)) EndPartition();
    if (!Fault(calm_ / 3)) return;
    if (is_served_) return Kill(hosts_.front());
    EndPartition();
    StopCoordinator(0);
    // The coordinator that outlasts the partition starts last, so its node numbers are the higher.
    Coordinator* twin = Draw(2) == 0 ? &StartCoordinator(1) : nullptr;
    StartCoordinator(0).twin = twin;
    if (twin == nullptr) return;
    twin->twin = serving_[0];
    for (Host& host : hosts_) host.side = Draw(2);
  }

  void EndPartition() {
    StopCoordinator(1);
    for (Host& host : hosts_) host.side = 0;
  }

  // The coordinators.

  Coordinator& StartCoordinator(int side, uint64_t server_nonce = 0) {
    Coordinator& coordinator = coordinators_.emplace_back();
    coordinator.roster.emplace(
        Roster::Options{.wall_clock = [this] { return wall_time_ += absl::Hours(1); },
                        .random = [this] { return random_(); },
                        .server_host = server_nonce == 0 ? "" : hosts_.front().name,
                        .server_nonce = server_nonce,
                        .log =
                            [this, &coordinator](const std::string& line) {
                              ++marks_[line];
                              EXPECT_FALSE(is_served_ && line.starts_with("host0 is left out"));
                              coordinator.has_just_resumed |= line == "the job goes on";
                            },
                        .settling_time = absl::Seconds(1)},
        /*first_node=*/1000 * std::ssize(coordinators_));
    serving_[side] = &coordinator;
    return coordinator;
  }

  void StopCoordinator(int side) {
    if (serving_[side] != nullptr) std::exchange(serving_[side], nullptr)->roster.reset();
  }

  bool IsUp(const Coordinator* coordinator) const {
    return coordinator != nullptr && coordinator->roster && now_ >= coordinator->paused_until;
  }

  // Sends a message to or from a host. A launcher's own coordinator is always within its reach.
  void Send(const Host& host, const Action& delivery) {
    if (Serves(host)) return Later(UpTo(20), delivery);
    if (now_ >= host.cut_off_until) Transmit(network_faults_, delivery);
  }

  // The launchers, which follow launcher/cluster/machine.cc and launcher/supervisor/supervisor.cc.

  void StartLauncher(Host& host, int64_t job_id) {
    const uint64_t nonce = random_();
    const std::string data = job_id != 0 ? host.launcher->data : Fault(10) ? "wrong" : "right";
    const JoinRequest request = {.host = host.name,
                                 .ranks = host.ranks,
                                 .min_machines = min_machines_,
                                 .max_machines = max_machines_,
                                 .is_elastic = is_elastic_,
                                 .heartbeat_timeout = kHeartbeatTimeout,
                                 .facts = {{"data", data}},
                                 .progress = Draw(3),
                                 .starting_point = host.name,
                                 .job_id = job_id};
    host.launcher = &launchers_.emplace_back(Launcher{nonce, data, Poller(nonce, request), now_});
    if (Serves(host) && job_id == 0) StartCoordinator(0, nonce);
  }

  void EndLauncher(Launcher& launcher) {
    launcher.is_alive = false;
    for (Worker* worker : launcher.workers) worker->is_alive = false;
  }

  // The launcher is started again a little later, as by a scheduler.
  void Kill(Host& host) {
    if (host.launcher == nullptr) return;
    EndLauncher(*std::exchange(host.launcher, nullptr));
    host.start_at = now_ + UpTo(is_healed_ ? 500 : 3000);
    if (Serves(host)) StopCoordinator(0);
  }

  void Exit(Host& host) {
    host.launcher->poller.Leave();
    if (!host.launcher->poller.has_ended()) Poll(host, *host.launcher);
    Kill(host);
  }

  void Act(Host& host, Launcher& self) {
    const Poller::View view = self.poller.Look();
    EXPECT_TRUE(view.events.empty());  // HandleReply has taken them.
    if (!view.refusal.ok() || (!is_healed_ && now_ - self.last_progress > kJoinTimeout))
      return Exit(host);
    if (view.is_dropped) {
      ++marks_["was told that it is dropped"];
      if (self.is_trial || !self.assignment) return Exit(host);
      EndLauncher(self);
      return StartLauncher(host, self.assignment->agreement.job_id);
    }
    if (view.ending && !self.is_trial) return Exit(host);
    if (view.assignment && (!self.assignment || view.ending)) {
      self.assignment = view.assignment;
      if (view.missed_round) ++marks_["joined late"];
      AskForRound(self, /*is_trial=*/!view.missed_round && self.round < trials_);
    } else if (view.is_in_round) {
      for (int local_rank = 0; !self.has_started && local_rank < host.ranks; ++local_rank)
        StartWorker(self, {.id = {host.name, local_rank, self.assignment->node}});
      self.has_started = true;
      if (Fault(10 * calm_)) self.poller.TellOfStop("SIGTERM");
      RunWorkers(host, self, /*must_stop=*/!view.stopped_by.empty());
      const bool all_train = std::ranges::all_of(self.workers, &Worker::is_in_group);
      if (all_train && view.trouble.ok() && view.waits_for.empty()) self.last_progress = now_;
    }
    if (self.call_deadline && now_ >= *self.call_deadline) {
      self.call_deadline.reset();
      self.poller.HandleReply({}, absl::DeadlineExceededError("no answer"));
    }
    if (!self.call_deadline) Poll(host, self);
  }

  void AskForRound(Launcher& self, bool is_trial) {
    for (Worker* worker : std::exchange(self.workers, {})) worker->is_alive = false;
    self.exits.clear();
    self.has_started = false;
    self.generation = 0;
    self.is_trial = is_trial;
    self.round =
        self.poller.AskFor({.name = is_trial ? "trial" : "train",
                            .min_ranks = needs_all_ranks_ ? std::nullopt : std::optional(1),
                            .max_restarts = 1000,
                            .takes_newcomers = !is_trial});
  }

  void Poll(Host& host, Launcher& self) {
    const auto request = std::make_shared<const PollRequest>(self.poller.NextRequest());
    const int64_t call = ++self.call;
    self.call_deadline = now_ + kCallTimeout;
    Send(host, [this, &host, &self, request, call, coordinator = serving_[host.side]] {
      // A launcher's calls share a connection, so they do not overtake each other.
      if (!IsUp(coordinator) || call < self.delivered) return;
      self.delivered = call;
      const auto reply =
          std::make_shared<const absl::StatusOr<PollReply>>(Answer(*coordinator, self, *request));
      RoundLog* log = &logs_[coordinator->roster->round_state()];
      Send(host, [this, &self, request, reply, call, log] {
        if (!self.is_alive || call != self.call || !self.call_deadline) return;
        self.call_deadline.reset();
        self.poller.HandleReply(*request, *reply);
        for (const ClusterEvent& event : self.poller.Look().events) {
          CheckEvent(self, event, *log);
          Obey(self, event);
        }
      });
    });
  }

  void Obey(Launcher& self, const ClusterEvent& event) {
    if (const auto* formed = std::get_if<decision::Formed>(&event.what)) {
      self.generation = formed->generation;
    } else if (const auto* start = std::get_if<decision::Start>(&event.what)) {
      if (start->member.id.node == self.assignment->node) StartWorker(self, start->member);
    } else if (const auto* evict = std::get_if<decision::Evict>(&event.what)) {
      if (evict->member.id.node == self.assignment->node && evict->member.pid != 0)
        EndWorker(self, workers_.at(evict->member.pid - 1));
    } else if (const auto* fault = std::get_if<decision::Survived>(&event.what)) {
      ++marks_[std::string(fault->failure.status.message())];
    }
  }

  // The workers, which join groups and leave them when told. A trial ends once its group forms.

  void StartWorker(Launcher& launcher, Member member) {
    member.pid = static_cast<int>(workers_.size()) + 1;
    member.round = launcher.round;
    launcher.workers.push_back(&workers_.emplace_back(Worker{member}));
  }

  static void EndWorker(Launcher& launcher, Worker& worker,
                        std::optional<ExitReason> reason = std::nullopt) {
    if (std::exchange(worker.is_alive, false))
      launcher.exits.push_back({worker.member, "has exited", /*would_repeat=*/false, reason});
  }

  void RunWorkers(Host& host, Launcher& launcher, bool must_stop) {
    std::vector<Member> running;
    for (Worker* worker : launcher.workers) {
      if (Fault(4 * calm_)) EndWorker(launcher, *worker);
      if (must_stop) EndWorker(launcher, *worker, ExitReason::kStopped);
      if (!worker->is_alive) continue;
      if (worker->is_in_group && Fault(2 * calm_)) {
        const std::array ends = {Draw(2), 1 + Draw(2 * max_machines_)};
        worker->trouble = AsFault(fault::kCutLink, absl::UnavailableError("no answer"), ends);
        worker->is_in_group = false;
      }
      running.push_back(worker->member);
      CallCoordinator(host, launcher, *worker);
    }
    std::erase_if(launcher.workers, [](const Worker* worker) { return !worker->is_alive; });
    launcher.poller.TellOfWorkers(running, {}, std::exchange(launcher.exits, {}));
  }

  void CallCoordinator(Host& host, Launcher& launcher, Worker& self) {
    Send(host, [this, &host, &launcher, &self, after = self.generation, joins = !self.is_in_group,
                coordinator = serving_[host.side]] {
      if (!IsUp(coordinator)) return;
      const auto state = coordinator->roster->RoundStateOf(self.member);
      const RankStatus status = {.step = launcher.is_trial ? 0 : after, .phase = "step"};
      if (!state.ok() || !(*state)->Heartbeat(self.member, status, now_).ok()) return;
      Membership& membership = (*state)->membership();
      if (!joins) {
        if (!membership.HealthOf(after).ok() || membership.newcomer_waits())
          Send(host, [&self, after] { self.is_in_group &= self.generation != after; });
        return;
      }
      Must(membership.Join(self.member, after, self.trouble, now_));
      (*state)->PublishDecisions(now_);
      Observe(*coordinator);
      const auto assignment = membership.AssignmentOf(self.member, after).value_or(std::nullopt);
      if (!assignment) return;
      Send(host, [&launcher, &self, after, assignment] {
        if (self.generation != after) return;
        self.generation = assignment->generation;
        self.is_in_group = true;
        self.trouble = absl::OkStatus();
        if (assignment->must_stop || launcher.is_trial)
          EndWorker(launcher, self, ExitReason::kFinished);
      });
    });
  }

  // The checks.

  absl::StatusOr<PollReply> Answer(Coordinator& coordinator, const Launcher& caller,
                                   const PollRequest& request) {
    Roster& roster = *coordinator.roster;
    if (request.introduction) {
      const decision::Formed& group = request.introduction->last_group;
      std::vector<int>& pids = coordinator.groups[group.generation];
      pids.clear();
      for (const Member& member : group.members) pids.push_back(member.pid);
    }
    const std::shared_ptr<RoundState> state = roster.round_state();
    const int64_t earlier_events = state ? state->event_count() : 0;
    const int64_t node = caller.assignment ? caller.assignment->node : 0;
    const bool was_in_round =
        roster.RoundStateOf({.id = {.node = node}, .round = request.round.number}).ok();

    absl::StatusOr<PollReply> reply = roster.Poll(request, now_);
    Observe(coordinator);
    if (!reply.ok() || !reply->waits_for.empty())
      ++marks_[reply.ok() ? reply->waits_for : std::string(reply.status().message())];
    if (!reply.ok() || !reply->assignment) return reply;
    CheckAssignment(caller, *reply->assignment);
    // A machine that enters a round under way gets the events from then on, and the others all.
    if (reply->is_in_round) {
      const bool is_late = state == roster.round_state() && !was_in_round;
      logs_[roster.round_state()].next.try_emplace(node, is_late ? earlier_events : 0);
    }
    return reply;
  }

  void CheckAssignment(const Launcher& caller, const NodeAssignment& given) {
    const int64_t job_id = given.agreement.job_id;
    EXPECT_EQ(owners_.try_emplace(given.node, caller.nonce).first->second, caller.nonce)
        << "a node number was given twice";
    EXPECT_EQ(owners_.try_emplace(job_id, 0).first->second, 0U) << "a job's id is a node number";
    EXPECT_TRUE(agreements_.try_emplace(job_id, given.agreement).first->second == given.agreement)
        << "one job has two agreements";
    EXPECT_EQ(job_data_.try_emplace(job_id, caller.data).first->second, caller.data)
        << "a machine with other facts was admitted";
    if (!caller.assignment) return;
    EXPECT_EQ(given.node, caller.assignment->node) << "a machine's node number has changed";
    EXPECT_EQ(job_id, caller.assignment->agreement.job_id) << "a machine was moved to another job";
  }

  void CheckEvent(const Launcher& receiver, const ClusterEvent& event, RoundLog& log) {
    const int64_t number = log.next.at(receiver.assignment->node)++;
    ASSERT_LT(number, std::ssize(log.events)) << "an event came twice";
    EXPECT_EQ(event.time, log.events[number]) << "an event was skipped or came twice";
    const auto* formed = std::get_if<decision::Formed>(&event.what);
    if (formed == nullptr) return;
    EXPECT_GT(formed->generation, receiver.generation) << "the generations went back";
    std::set<int64_t> nodes;
    for (const Member& member : formed->members) nodes.insert(member.id.node);
    EXPECT_LE(std::ssize(nodes), max_machines_);
    EXPECT_LE(std::ssize(formed->members), receiver.assignment->agreement.max_ranks);
  }

  // Runs after everything that a coordinator does.
  void Observe(Coordinator& coordinator) {
    const bool has_resumed = std::exchange(coordinator.has_just_resumed, false);
    const std::shared_ptr<RoundState>& state = coordinator.roster->round_state();
    if (!state) return;
    std::vector<absl::Time>& events = logs_[state].events;
    if (std::ssize(events) < state->event_count()) {
      const std::vector<ClusterEvent> fresh = state->EventsFrom(std::ssize(events));
      events.resize(state->event_count() - fresh.size());  // With no machine, none are kept.
      for (const ClusterEvent& event : fresh) events.push_back(event.time);
    }
    if (!has_resumed || coordinator.twin == nullptr || !coordinator.twin->roster) return;
    coordinator.resumed_group = coordinator.groups[state->membership().generation()];
    if (coordinator.resumed_group.empty()) return;
    ++marks_["one of two coordinators went on"];
    EXPECT_NE(coordinator.resumed_group, coordinator.twin->resumed_group)
        << "two coordinators went on with the same group";
  }

  // Whether as many machines as the job can take are in its last round, and all their workers are
  // in one healthy group that each of those machines has heard of.
  bool IsTraining() const {
    if (!IsUp(serving_[0]) || !serving_[0]->roster->round_state()) return false;
    RoundState& state = *serving_[0]->roster->round_state();
    const int64_t generation = state.membership().generation();
    int machines = 0;
    size_t ranks = 0;
    for (const Host& host : hosts_) {
      const Launcher* launcher = host.launcher;
      if (launcher == nullptr || !launcher->has_started || launcher->is_trial) continue;
      ++machines;
      for (const Worker* worker : launcher->workers) {
        if (!worker->is_in_group || worker->generation != generation) return false;
        if (launcher->generation != generation) return false;
        ++ranks;
      }
    }
    return machines == max_machines_ && ranks == state.group().size() &&
           state.membership().HealthOf(generation).ok();
  }

  // What the seed picks.
  const int max_machines_ = 1 + Draw(4);
  const bool is_elastic_ = Draw(3) > 0;
  const int min_machines_ = is_elastic_ ? 1 + Draw(max_machines_) : max_machines_;
  const bool needs_all_ranks_ = !is_elastic_ && Draw(2) == 0;
  const bool is_served_ = Draw(3) == 0;  // Whether the first host's launcher is the coordinator.
  const int trials_ = Draw(3);           // The rounds before the training.
  const int network_faults_ = 10 << Draw(4);
  const int calm_ = 75 << Draw(3);  // About the number of periods between two faults of one kind.

  Marks& marks_;
  bool is_healed_ = false;
  absl::Time wall_time_ = absl::UnixEpoch();  // Each reading is far later than the one before.
  std::vector<Host> hosts_;
  std::array<Coordinator*, 2> serving_ = {};  // By side.
  // Late messages refer to these, so none is removed.
  std::deque<Coordinator> coordinators_;
  std::deque<Launcher> launchers_;
  std::deque<Worker> workers_;  // By pid, from 1.

  std::map<std::shared_ptr<RoundState>, RoundLog> logs_;
  std::map<int64_t, uint64_t> owners_;          // The nonce of each node, and 0 for a job's id.
  std::map<int64_t, JobAgreement> agreements_;  // By job id, as is `job_data_`.
  std::map<int64_t, std::string> job_data_;
};

TEST(RosterSimulation, KeepsItsInvariantsAndTrainsOnceFaultsEnd) {
  auto random = SeededRandom();
  Marks marks;
  const int runs = IsLongRun() ? 3000 : 240;
  for (int run = 0; run < runs; ++run) {
    JobSimulation(random(), marks).Run();
    ASSERT_FALSE(HasFailure()) << "run " << run;
  }
  const auto count = [&](std::string_view words) {
    int total = 0;
    for (const auto& [mark, times] : marks) total += absl::StrContains(mark, words) ? times : 0;
    return total;
  };
  EXPECT_GT(count("healed by itself"), runs * 2 / 3);
  for (const char* words : {
           "it is starting",
           "came and left again",
           "all machines need the same job",
           "it now serves another job",
           "no other machine of this job has come back",
           "an earlier job is ending",
           "an earlier job's machines have fallen silent",
           "has no room for this machine",
           "joined late",
           "other machines are still preparing",
           "it is down or cut off",
           "was told that it is dropped",
           "is cut, so this machine is left out",
           "so the job has fewer than it began with",
           "machines have come back",
           "the rest are too few to go on",
           "was lost while the coordinator was away",
           "one of two coordinators went on",
           "healed by starting the job again",
       }) {
    EXPECT_GT(count(words), 0) << words;
  }
}

}  // namespace
}  // namespace lockstep::test
