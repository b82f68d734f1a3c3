// How the general ops' kernels go through their operands.
//
// A *walk* visits each position of a few nested axes, and keeps an offset in each of several
// *channels*, which are mostly the operands. Each visit, or *item*, takes a *run* of neighbouring
// positions on one axis, which are its *lanes*. A run is some vectors wide on the CPU, and one
// element wide on a GPU.

#ifndef LOCKSTEP_OPS_GENERAL_WALK_H_
#define LOCKSTEP_OPS_GENERAL_WALK_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace lockstep::general {

// A tensor may have so many axes that are longer than 1. A reduction's walk has two more.
inline constexpr int kMostAxes = 8;

// The channels before kOutput are the inputs'. kLane counts the positions on the lanes' axis.
inline constexpr int kOutput = 4;
inline constexpr int kLane = 5;
inline constexpr int kChannels = 6;
using Offsets = std::array<int64_t, kChannels>;

struct Axis {
  int64_t size = 1;
  Offsets strides = {};
};
using Axes = std::vector<Axis>;  // The slowest comes first.

// One item of a walk.
struct Lanes {
  // Returns a lane's offset in a channel.
  constexpr int64_t Of(int channel, int64_t lane) const {
    return at[channel] + lane * strides[channel];
  }

  Offsets at;
  Offsets strides;
  int64_t count;
};

struct Walk {
  // Takes one position at a time.
  static Walk Plain(const Axes& axes);
  // Takes runs of up to `width` along an axis that suits them. All lanes of a run have the same
  // offset in the channel `uniform`.
  static Walk InRuns(const Axes& axes, int64_t width, int uniform = kLane);
  // Takes the runs along axes[lane_axis].
  static Walk Along(Axes axes, size_t lane_axis, int64_t width);

  constexpr Offsets OffsetsOf(int64_t item) const {
    Offsets at = {};
    for (int k = 0; k < rank; ++k) {
      const int64_t rest = k + 1 < rank ? item / axes[k].size : 0;
      const int64_t index = item - rest * axes[k].size;
      for (int c = 0; c < kChannels; ++c) at[c] += index * axes[k].strides[c];
      item = rest;
    }
    return at;
  }
  constexpr int64_t CountAt(const Offsets& at) const {
    return std::min(width, lanes.size - at[kLane]);
  }
  constexpr Lanes LanesOf(int64_t item) const {
    const Offsets at = OffsetsOf(item);
    return {at, lanes.strides, CountAt(at)};
  }

  std::array<Axis, kMostAxes + 2> axes = {};  // The fastest comes first. They count runs.
  int rank = 0;
  int64_t items = 0;
  Axis lanes;
  int64_t width = 1;
};

// Goes through a walk's items in order, and divides only where the fastest axis starts again.
class Cursor {
 public:
  constexpr Cursor(const Walk& walk, int64_t item) : walk_(walk), item_(item) { Seek(); }

  constexpr int64_t item() const { return item_; }
  constexpr int64_t at(int channel) const { return at_[channel]; }
  constexpr bool ends_line() const { return left_ == 1; }

  constexpr void Advance() {
    ++item_;
    if (--left_ == 0) return Seek();
    for (int c = 0; c < kChannels; ++c) at_[c] += walk_.axes[0].strides[c];
  }

 private:
  constexpr void Seek() {
    at_ = walk_.OffsetsOf(item_);
    left_ = walk_.rank > 1 ? walk_.axes[0].size - item_ % walk_.axes[0].size : walk_.items - item_;
  }

  const Walk& walk_;
  int64_t item_;
  int64_t left_ = 0;  // On the fastest axis, with this item.
  Offsets at_ = {};
};

// Leaves out the axes of size 1, and merges neighbours that every channel takes for one axis.
Axes Coalesce(const Axes& axes);

// Runs along a shorter axis would waste most of their lanes.
inline constexpr int64_t kShortestRun = 8;

}  // namespace lockstep::general

#endif  // LOCKSTEP_OPS_GENERAL_WALK_H_
