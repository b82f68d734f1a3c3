#include <atomic>
#include <cmath>
#include <thread>

#include "absl/time/clock.h"
#include "core/base/fault.h"
#include "launcher/protocol/channel.h"
#include "launcher/protocol/encoding.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

// Gives the line of an event that a worker has sent at time 1.5.
std::string LineAfterSending(RunEvent event) {
  event.time = 1.5;
  const std::string encoded = EncodeMessage<WorkerMessage>(NumberedRecord{1, 0, std::move(event)});
  const WorkerMessage message = Must(DecodeMessage<WorkerMessage>(encoded));
  return FormatEvent(std::get<RunEvent>(std::get<NumberedRecord>(message).record));
}

TEST(Protocol, EventsReachTheMetricsAsTheseLines) {
  EXPECT_EQ(LineAfterSending(StepEvent({3, 1, 0.5, 0.25, INFINITY, 64}, absl::Seconds(2))),
            R"({"event":"step","time":1.5,"step":3,"epoch":1,"loss":0.5,"lr":0.25,)"
            R"("grad_norm":null,"samples":64,"seconds":2.0})");
  EXPECT_EQ(LineAfterSending(EvalEvent({3, 0.5, 10, 0.0})),
            R"({"event":"eval","time":1.5,"step":3,"loss":0.5,"samples":10,"accuracy":0.0})");
  EXPECT_EQ(LineAfterSending(PaceEvent({9, 4, 0.25, 0.5, 0.75, 1, {0.25, 0.75}})),
            R"({"event":"pace","time":1.5,"step":9,"steps":4,"fastest":0.25,"median":0.5,)"
            R"("slowest":0.75,"slowest_rank":1,"work":[0.25,0.75]})");
  EXPECT_EQ(LineAfterSending(FallbackEvent({"it is slow", {1}}, 2)),
            R"({"event":"fallback","time":1.5,"ranks":[1],"message":"on rank 1, it is slow"})");
  const Failure failure = {fault::kBadLink, {0, 1}, 3, absl::DataLossError("caf\xE9.")};
  EXPECT_EQ(LineAfterSending(FaultEvent(failure, "redo", absl::UnixEpoch(), {"step"})),
            R"({"event":"fault","time":1.5,"step":3,"ranks":[0,1],"message":"caf)"
            "\xEF\xBF\xBD"
            R"(.","kind":"bad_link","action":"redo","during":["step"]})");
}

TEST(Protocol, AnEvaluationKeepsItsMetricsAndItsMatrixOnTheWayToTheFileAndBack) {
  EvalReport eval = {3, 0.5, 10};
  eval.f1 = 0.25;
  eval.auc = 0.75;
  eval.top5 = 1;
  eval.confusion = {{"cat"}, 4, {1, 2, 3, 4}};
  eval.is_of_average = true;
  eval.early_stop = "why";
  const std::string line = LineAfterSending(EvalEvent(eval));
  EXPECT_EQ(line,
            R"({"event":"eval","time":1.5,"step":3,"loss":0.5,"samples":10,"f1":0.25,"auc":0.75,)"
            R"("top5":1.0,"ema":true,"early_stop":"why",)"
            R"("confusion":{"classes":["cat"],"other_classes":4,"counts":[[1,2],[3,4]]}})");
  EXPECT_EQ(FormatEvent(ParseEvent(line).value()), line);
  const std::string ragged = R"({"event":"eval","confusion":{"classes":["a"],"counts":[[1,2]]}})";
  EXPECT_FALSE(ParseEvent(ragged).value().As<EvalReport>()->confusion);
}

TEST(Protocol, NamesInAnEvaluationAreShownAsText) {
  EvalReport eval = {3, 0.5, 10, 0.5};
  eval.majority_share = 0.5;
  eval.never_predicted = {"\x1b[2J", "caf\xE9"};
  eval.never_predicted_count = 2;
  EXPECT_THAT(FormatEval(eval), HasSubstr(R"(never predicted: '\x1b[2J', 'caf)"));
  EXPECT_THAT(FormatEvalAsJson(eval), HasSubstr("\"caf\xEF\xBF\xBD\""));
}

TEST(Protocol, AStatusKeepsItsMarksAndAPathItsBytes) {
  const absl::Status error =
      AsFault(fault::kBadCheckpoint, absl::DataLossError("two\nlines \xFF"), std::vector{2, 5});
  const Notice sent = notice::Written{notice::Written::File::kBest, 7, "caf\xE9", error};
  const WorkerMessage message =
      Must(DecodeMessage<WorkerMessage>(EncodeMessage<WorkerMessage>(sent)));
  const auto& written = std::get<notice::Written>(std::get<Notice>(message));
  EXPECT_EQ(written.file, notice::Written::File::kBest);
  EXPECT_EQ(written.step, 7);
  EXPECT_EQ(written.draft, "caf\xE9");
  EXPECT_EQ(written.error, error);
}

TEST(Protocol, AWorkerGetsTheTokenButNotTheCoordinatorsKey) {
  const WorkerConfig config = {
      .access = {.token = "token", .key = "key", .authority = "authority"}};
  const Access access = Must(DecodeMessage<WorkerConfig>(EncodeMessage(config))).access;
  EXPECT_EQ(access.token, "token");
  EXPECT_EQ(access.authority, "authority");
  EXPECT_EQ(access.key, "");
}

TEST(Protocol, AFrameIsTakenOnlyWhenItIsWhole) {
  const std::string payload(300, 'x');
  const std::string frame = Frame(payload);
  for (size_t size = 0; size < frame.size(); ++size) {
    std::string_view part(frame.data(), size);
    EXPECT_FALSE(TakeFrame(part));
    EXPECT_EQ(part.size(), size);
  }
  const std::string two = frame + Frame("");
  std::string_view stream = two;
  EXPECT_EQ(TakeFrame(stream).value(), payload);
  EXPECT_EQ(TakeFrame(stream).value(), "");
  EXPECT_EQ(stream, "");
}

TEST(Protocol, AWorkerHoldsFewRecordsHoweverFarItOutrunsItsLauncher) {
  Fd socket;
  WorkerChannel worker = Must(WorkerChannel::Create(socket));
  LauncherChannel launcher(std::move(socket));
  constexpr int kRecords = 400;
  std::atomic<int> added = 0;
  const std::jthread steps([&] {
    for (; added < kRecords; ++added) launcher.AddRecord(Connected{std::string(100'000, 'x')});
    EXPECT_TRUE(launcher.Flush().ok());
  });
  int most_held = 0;
  for (int received = 0; received < kRecords; absl::SleepFor(absl::Milliseconds(1))) {
    most_held = std::max(most_held, added - received);
    received += static_cast<int>(Must(worker.Receive()).size());
  }
  EXPECT_LT(most_held, 30);
}

TEST(Protocol, RecordsDoNotWaitForTheLauncherAndAFatalReasonFollowsThem) {
  Fd socket;
  WorkerChannel worker = Must(WorkerChannel::Create(socket));
  LauncherChannel launcher(std::move(socket));
  constexpr int kRecords = 100;
  const std::string name(10'000, 'x');  // Together they are more than a socket holds.
  for (int i = 0; i < kRecords; ++i) launcher.AddRecord(Connected{name});

  std::vector<WorkerMessage> messages;
  const auto receive = [&] {
    for (WorkerMessage& message : Must(worker.Receive())) messages.push_back(std::move(message));
  };
  std::atomic<bool> has_sent = false;
  const std::jthread dying([&] {
    launcher.SendFatalReason(FatalReason::kFailedCheck);
    has_sent = true;
  });
  for (; !has_sent; std::this_thread::yield()) receive();
  receive();

  ASSERT_EQ(messages.size(), kRecords + 1);
  for (int i = 0; i < kRecords; ++i) EXPECT_EQ(std::get<NumberedRecord>(messages[i]).index, i);
  EXPECT_EQ(std::get<FatalReason>(messages.back()), FatalReason::kFailedCheck);
}

}  // namespace
}  // namespace lockstep::test
