#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_HANDLES_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_HANDLES_H_

#include <bit>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "tests/cuda/doubles/machine.h"

namespace lockstep::doubles {

// The live objects of one type. A handle is a number that is never given out again, so using a
// destroyed one is always a breach.
template <typename T>
class Handles {
 public:
  template <typename Handle>
  static void Create(Handle* handle, T object) {
    const std::lock_guard lock(Table().mutex);
    *handle = std::bit_cast<Handle>(++Table().last);
    Table().live[*handle] = std::make_shared<T>(std::move(object));
  }

  static std::shared_ptr<T> Find(const void* handle) {
    const std::lock_guard lock(Table().mutex);
    const auto found = Table().live.find(handle);
    if (found == Table().live.end()) Breach("a handle or descriptor is destroyed or never existed");
    return found->second;
  }

  static void Destroy(const void* handle) {
    if (handle == nullptr) return;
    const std::lock_guard lock(Table().mutex);
    if (Table().live.erase(handle) == 0) Breach("a handle or descriptor is destroyed twice");
  }

 private:
  struct State {
    std::mutex mutex;
    std::map<const void*, std::shared_ptr<T>> live;
    // Starts far from the handles of other types.
    uintptr_t last = reinterpret_cast<uintptr_t>(this) << 16;
  };

  static State& Table() {
    static auto* const state = new State;
    return *state;
  }
};

}  // namespace lockstep::doubles

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_HANDLES_H_
