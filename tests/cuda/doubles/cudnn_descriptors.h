// The handles and descriptors of cuDNN's double. A descriptor is created, set, finalized and then
// only read. It may be destroyed once those that name it are finalized.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_CUDNN_DESCRIPTORS_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_CUDNN_DESCRIPTORS_H_

#include <bit>
#include <cstdint>
#include <map>
#include <vector>

#include "tests/cuda/doubles/cudnn_rules.h"
#include "tests/cuda/doubles/handles.h"

namespace lockstep::doubles::cudnn {

struct Context {
  int gpu;
  cudaStream_t stream = nullptr;
};

struct Descriptor {
  Kind kind;
  bool finalized = false;
  // Pointers and doubles are stored as their bits.
  std::map<Name, std::vector<int64_t>> attributes;

  // Finalizing fills these, and hands them on from operation to graph, engine, config and plan.
  Operation op;
  Engine engine = kUnbuildable;
  int gpu = -1;

  bool Has(Name name) const { return attributes.contains(name); }
  int64_t Get(Name name, int64_t otherwise = 0) const {
    return Has(name) ? attributes.at(name)[0] : otherwise;
  }
  void* Pointer(Name name) const { return std::bit_cast<void*>(Get(name)); }
  const Descriptor& Child(Name name) const { return *Handles<Descriptor>::Find(Pointer(name)); }
};

// All of these throw a Refusal where cuDNN gives an error.
void RequireNonNull(const void* pointer);
Context& FindContext(const void* handle);
Descriptor& Find(const void* handle);
const Descriptor& FindFinalized(const void* handle, Kind kind);

void Set(Descriptor& d, Name name, Type type, int64_t count, const void* array);
void Finalize(Descriptor& d);
// If `room` is 0 or `array` is null, returns the total number of values. Get never creates
// descriptors. It fills the caller's own, and finalizes them.
int64_t Get(const Descriptor& d, Name name, Type type, int64_t room, void* array);

// A variant pack's addresses, by unique id.
std::map<int64_t, void*> Pointers(const Descriptor& pack);

}  // namespace lockstep::doubles::cudnn

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_CUDNN_DESCRIPTORS_H_
