#ifndef LOCKSTEP_CORE_COLLECTIVE_TRACED_COMMUNICATOR_H_
#define LOCKSTEP_CORE_COLLECTIVE_TRACED_COMMUNICATOR_H_

#include <atomic>
#include <memory>

#include "core/base/timeline.h"
#include "core/collective/communicator.h"
#include "core/collective/signature.h"

namespace lockstep {

// Counts and times a rank's collectives. Any thread may read it, and so may a process that shares
// its memory.
struct CollectiveTrace {
  std::atomic<int64_t> calls;
  std::atomic<bool> is_inside;
  std::atomic<int64_t> nanoseconds_inside;

  // A reader that races with SetLast may get a mix of the old and the new signature.
  void SetLast(const Signature& call);
  Signature last() const;

 private:
  std::atomic<Signature::Kind> kind_;
  std::atomic<DType> dtype_;
  std::atomic<int32_t> root_;
  std::atomic<int64_t> count_;
};

// Wraps `inner` so that every call updates `trace`, and also `timeline` if that is not null.
std::unique_ptr<Communicator> Trace(std::unique_ptr<Communicator> inner,
                                    std::shared_ptr<CollectiveTrace> trace,
                                    Timeline* timeline = nullptr);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_TRACED_COMMUNICATOR_H_
