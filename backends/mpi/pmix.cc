#include "backends/mpi/pmix.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <cstdint>

namespace {

// These follow the PMIx standard's ABI, since Open MPI's packages come without PMIx's headers.
struct Process {
  std::array<char, 256> name_space;
  uint32_t rank;
};
struct Value {
  uint16_t type;
  const char* string;
};
constexpr uint16_t kStringType = 3;
constexpr const char* kHostNameKey = "pmix.hname";
constexpr int kLostConnection = -61;
constexpr int kEventActionComplete = -334;
using EventDone = void(int status, void* results, size_t count, void* release, void* own_data,
                       void* data);

std::atomic<bool> has_lost_daemon = false;

// PMIx calls the handlers of a single event before Open MPI's, and stops at one that completes it.
void OnLostConnection(size_t /*handler*/, int /*event*/, const Process* /*source*/, void* /*info*/,
                      size_t /*info_count*/, void* /*results*/, size_t /*result_count*/,
                      EventDone* done, void* data) {
  has_lost_daemon = true;
  kill(getpid(), SIGTERM);
  if (done != nullptr) done(kEventActionComplete, nullptr, 0, nullptr, nullptr, data);
}

// Looks a function up in libpmix. Returns null if Open MPI has PMIx built in and hidden instead.
template <typename Function>
Function* Find(const char* name) {
  void* const library = dlopen("libpmix.so.2", RTLD_NOW);
  return library != nullptr ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
}

}  // namespace

namespace lockstep::mpi {

void OutliveDaemon() {
  auto* const add =
      Find<int(int*, size_t, void*, size_t, decltype(&OnLostConnection), void*, void*)>(
          "PMIx_Register_event_handler");
  int event = kLostConnection;
  if (add != nullptr) add(&event, 1, nullptr, 0, OnLostConnection, nullptr, nullptr);
}

bool HasLostDaemon() { return has_lost_daemon; }

}  // namespace lockstep::mpi

// Returns the host of rank 0, which no environment variable names, or null if it is unknown. The
// process stays a client of the PMIx server until it calls LockstepLeavePmix.
extern "C" [[gnu::visibility("default")]] const char* LockstepFirstMpiHost() {
  auto* const init = Find<int(Process*, void*, size_t)>("PMIx_Init");
  auto* const get = Find<int(const Process*, const char*, void*, size_t, Value**)>("PMIx_Get");
  Process process{};
  if (init == nullptr || get == nullptr || init(&process, nullptr, 0) != 0) return nullptr;
  process.rank = 0;
  Value* value = nullptr;
  const bool is_known =
      get(&process, kHostNameKey, nullptr, 0, &value) == 0 && value->type == kStringType;
  return is_known ? value->string : nullptr;
}

extern "C" [[gnu::visibility("default")]] void LockstepLeavePmix() {
  auto* const is_client = Find<int()>("PMIx_Initialized");
  auto* const finalize = Find<int(void*, size_t)>("PMIx_Finalize");
  if (is_client != nullptr && finalize != nullptr && is_client() != 0) finalize(nullptr, 0);
}
