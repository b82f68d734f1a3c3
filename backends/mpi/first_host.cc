// Finds the host of rank 0 under mpirun. No environment variable names it, but the PMIx server
// knows.

#include <dlfcn.h>

#include <array>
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

// Looks a function up in libpmix. Returns null if Open MPI has PMIx built in and hidden instead.
template <typename Function>
Function* Find(const char* name) {
  void* const library = dlopen("libpmix.so.2", RTLD_NOW);
  return library != nullptr ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
}

}  // namespace

// Returns null if the host is unknown. The process stays a client of the PMIx server until it calls
// LockstepLeavePmix.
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
