#include "core/cluster/rpc/call_queue.h"

#include <chrono>

namespace lockstep {

std::optional<CallQueue::Event> CallQueue::Await(absl::Duration timeout) {
  Event event;
  const gpr_timespec deadline =
      gpr_time_from_micros(absl::ToInt64Microseconds(timeout), GPR_TIMESPAN);
  const auto outcome = queue_->AsyncNext(&event.call, &event.ok,
                                         gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), deadline));
  if (outcome == grpc::CompletionQueue::SHUTDOWN) return std::nullopt;
  return outcome == grpc::CompletionQueue::GOT_EVENT ? event : Event();
}

// A call comes out of the queue twice: when it arrives, and when its answer has gone.
void CallQueue::Handle(const Event& event) {
  auto* call = static_cast<Call*>(event.call);
  if (call == nullptr) return;
  if (!event.ok || refuses_ || !call->begin) {
    delete call;
    return;
  }
  call->answer = std::exchange(call->begin, nullptr)();
  if (!TryToFinish(call)) waiting_.push_back(call);
}

void CallQueue::AnswerWaiting() { waiting_.remove_if(TryToFinish); }

void CallQueue::Refuse(const absl::Status& why) {
  refuses_ = true;
  for (Call* call : std::exchange(waiting_, {})) call->Finish(why);
}

bool CallQueue::TryToFinish(Call* call) {
  std::optional<absl::Status> status = call->answer();
  if (!status && call->context.deadline() < std::chrono::system_clock::now())
    status = absl::DeadlineExceededError("the coordinator stopped waiting");
  if (status) call->Finish(*status);
  return status.has_value();
}

}  // namespace lockstep
