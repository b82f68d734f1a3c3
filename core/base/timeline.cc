#include "core/base/timeline.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace lockstep {

int64_t Timeline::Now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Timeline::Scope::Scope(Timeline* timeline, int label)
    : timeline_(timeline != nullptr && timeline->HasRoom() ? timeline : nullptr),
      span_{label, timeline_ != nullptr ? Now() : 0} {}

Timeline::Scope::~Scope() {
  if (timeline_ != nullptr) timeline_->Add({span_.label, span_.start, Now()});
}

int Timeline::Name(const Label& label) {
  const std::lock_guard lock(mutex_);
  std::vector<Label>& labels = recording_.labels;
  const auto number = std::ranges::find(labels, label) - labels.begin();
  if (number == std::ssize(labels)) labels.push_back(label);
  return static_cast<int>(number);
}

void Timeline::Start(size_t capacity) {
  const std::lock_guard lock(mutex_);
  recording_.spans.reserve(capacity);
  capacity_ = capacity;
}

Timeline::Recording Timeline::Stop() {
  const std::lock_guard lock(mutex_);
  capacity_ = 0;
  return {recording_.labels, std::exchange(recording_.spans, {})};
}

bool Timeline::HasRoom() {
  const std::lock_guard lock(mutex_);
  return recording_.spans.size() < capacity_;
}

void Timeline::Add(const Span& span) {
  const std::lock_guard lock(mutex_);
  if (recording_.spans.size() < capacity_) recording_.spans.push_back(span);
}

}  // namespace lockstep
