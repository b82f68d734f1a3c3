#include "core/collective/link_tap.h"

#include <algorithm>
#include <utility>

#include "core/base/arithmetic.h"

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

std::optional<LinkFault::Kind> LinkFault::KindNamed(std::string_view name) {
  if (name == "zero") return Kind::kZero;
  if (name == "stale") return Kind::kStale;
  if (name == "drop") return Kind::kDrop;
  return name == "flip" ? std::optional(Kind::kFlip) : std::nullopt;
}

bool LinkFault::Deliver(const char* source, char* target, size_t bytes) {
  if (bytes == 0) return false;
  switch (kind_) {
    case Kind::kZero:
      std::fill_n(target, bytes, 0);
      break;
    case Kind::kStale:
      earlier_[bytes].resize(bytes);
      std::ranges::copy(earlier_[bytes], target);
      Remember(source, bytes);
      break;
    case Kind::kDrop:
      break;
    case Kind::kFlip:
      std::copy_n(source, bytes, target);
      const size_t word = at_.value_or(bytes / 8) % DivideRoundingUp(bytes, 4);
      char& victim = target[std::min(word * 4 + bit_ / 8, bytes - 1)];
      victim = static_cast<char>(victim ^ (1 << bit_ % 8));
  }
  return !std::equal(source, source + bytes, target);
}

void LinkFault::Remember(const char* source, size_t bytes) {
  if (kind_ == Kind::kStale) earlier_[bytes].assign(source, source + bytes);
}

}  // namespace lockstep
