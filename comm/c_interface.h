// The interface of liblockstep_comm.so, which python/lockstep/distributed/library.py mirrors. The
// two ship together, so it has no version.
//
// A function that returns text returns null, or an error that lasts until the group's next call.
// A `call` is as for Group::Begin. A `dtype` is a name such as
// "bfloat16". Except for lockstep_abort, one thread at a time may use a group.

#ifndef LOCKSTEP_COMM_C_INTERFACE_H_
#define LOCKSTEP_COMM_C_INTERFACE_H_

#include <cstddef>
#include <cstdint>

extern "C" {
// NOLINTBEGIN(readability-identifier-naming)

struct LockstepGroup;

// A callback answers by setting `*answer` to text that lasts until its next call. It has failed if
// it sets none.
struct LockstepSettings {
  int rank;
  int size;
  int world_size;
  const int* world_ranks;  // Of the group's ranks. Drills count ranks so.
  const char* machine;     // These three are as in NetworkLocation, with the store as coordinator.
  const char* store_address;
  const char* own_address;
  bool has_remote_peers;
  double timeout_seconds;
  const char* token;
  const char* drills;                                    // Separated by spaces.
  const char* label;                                     // Begins each line on standard error.
  void (*share)(const char* text, const char** answer);  // Joins the ranks' texts with spaces.
};

// lockstep_close must follow, even if connecting fails.
LockstepGroup* lockstep_open();
const char* lockstep_connect(LockstepGroup* group, const LockstepSettings* settings);
void lockstep_tend(LockstepGroup* group, const char* site);
void lockstep_abort(LockstepGroup* group);
void lockstep_close(LockstepGroup* group);

const char* lockstep_barrier(LockstepGroup* group, const char* call);
const char* lockstep_sum(LockstepGroup* group, const char* call, const void* source, void* target,
                         int64_t count, const char* dtype, bool scatters, int divisor);
const char* lockstep_broadcast(LockstepGroup* group, const char* call, void* data, size_t bytes,
                               int root);
const char* lockstep_all_gather(LockstepGroup* group, const char* call, const void* source,
                                void* target, size_t bytes);
const char* lockstep_all_to_all(LockstepGroup* group, const char* call, const void* source,
                                const size_t* send_bytes, void* target,
                                const size_t* receive_bytes);

// These are the methods of Carrier. `run` answers with its error, or with "". `claims` has a signed
// sum and an L1 norm for each of `pieces`.
void lockstep_add_carrier(LockstepGroup* group, const char* name,
                          void (*run)(const char* collective, const void* source, void* target,
                                      size_t bytes, const char** answer));
const char* lockstep_carrier_begin(LockstepGroup* group, const char* call, bool* is_in_use);
const char* lockstep_carrier_judge(LockstepGroup* group, const char* failure, uint64_t balance,
                                   const double* claims, size_t pieces, const double* results,
                                   size_t first_result, size_t result_count, const char* dtype,
                                   bool* is_right);
void lockstep_carrier_tap(LockstepGroup* group, int from, void* data, size_t bytes);
int64_t lockstep_piece_elements();
double lockstep_link_timeout_seconds();

// NOLINTEND(readability-identifier-naming)
}

#endif  // LOCKSTEP_COMM_C_INTERFACE_H_
