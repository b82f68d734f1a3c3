#include "core/device/region.h"

namespace lockstep {

absl::StatusOr<Region> Region::Over(Device& device, Buffer buffer) {
  Region region;
  region.buffer_ = std::move(buffer);
  LS_TRY_ASSIGN(region.last_use_, device.NewEvent());
  return region;
}

absl::StatusOr<Region> Region::OnDevice(Device& device, size_t bytes) {
  LS_TRY_ASSIGN(Buffer buffer, device.Allocate(bytes));
  return Over(device, std::move(buffer));
}

absl::StatusOr<Region> Region::Pinned(Device& device, size_t bytes) {
  LS_TRY_ASSIGN(Buffer buffer, device.AllocatePinned(bytes));
  return Over(device, std::move(buffer));
}

absl::Status Region::BeginUse(Stream& stream) {
  if (last_stream_ == nullptr || last_stream_ == &stream) return absl::OkStatus();
  return stream.Wait(*last_use_);
}

absl::Status Region::EndUse(Stream& stream) {
  last_stream_ = &stream;
  return stream.Record(*last_use_);
}

absl::Status Region::AwaitIdle() {
  if (std::exchange(last_stream_, nullptr) == nullptr) return absl::OkStatus();
  return last_use_->Synchronize();
}

absl::Status Copy(Stream& stream, Region& target, Region& source, size_t bytes) {
  CHECK(bytes <= target.size() && bytes <= source.size());
  LS_TRY(target.BeginUse(stream));
  LS_TRY(source.BeginUse(stream));
  LS_TRY(stream.Copy(target.data(), source.data(), bytes));
  LS_TRY(source.EndUse(stream));
  return target.EndUse(stream);
}

absl::Status Zero(Stream& stream, Region& target) {
  LS_TRY(target.BeginUse(stream));
  LS_TRY(stream.Zero(target.data(), target.size()));
  return target.EndUse(stream);
}

namespace {

absl::Status CopyAndWait(Stream& stream, Region& region, void* target, const void* source) {
  LS_TRY(region.BeginUse(stream));
  LS_TRY(stream.Copy(target, source, region.size()));
  LS_TRY(region.EndUse(stream));
  return region.AwaitIdle();
}

}  // namespace

absl::Status Upload(Stream& stream, Region& target, const void* source) {
  return CopyAndWait(stream, target, target.data(), source);
}

absl::Status Download(Stream& stream, void* target, Region& source) {
  return CopyAndWait(stream, source, target, source.data());
}

}  // namespace lockstep
