#include "core/collective/device_tap.h"

namespace lockstep {

absl::Status DeviceTap::Expect(Stream& stream, int from, void* target, size_t bytes) {
  if (tap_ == nullptr || !tap_->Taps(from)) return absl::OkStatus();
  Arrival& arrival = expected_.emplace_back(from, target, std::vector<char>(bytes));
  LS_TRY(stream.Copy(arrival.contents.data(), target, bytes));
  return stream.Synchronize();
}

absl::Status DeviceTap::Deliver(Stream& stream) {
  for (auto& [from, target, contents] : std::exchange(expected_, {})) {
    std::vector<char> sent(contents.size());
    LS_TRY(stream.Copy(sent.data(), target, sent.size()));
    LS_TRY(stream.Synchronize());
    tap_->Deliver(from, sent.data(), contents.data(), sent.size());
    LS_TRY(stream.Copy(target, contents.data(), sent.size()));
    LS_TRY(stream.Synchronize());
  }
  return absl::OkStatus();
}

}  // namespace lockstep
