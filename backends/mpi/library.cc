#include "backends/mpi/library.h"

#include <mpi.h>

#include <array>
#include <atomic>
#include <cstdlib>

#include "backends/mpi/pmix.h"

namespace lockstep::mpi {
namespace {

std::atomic<bool> is_poisoned = false;

absl::Status Initialize() {
  int level = 0;
  int has_started = 0;  // A user's plugin may have started MPI, and must then also finalize it.
  if (MPI_Initialized(&has_started) == MPI_SUCCESS && has_started != 0) {
    LS_TRY(Check(MPI_Query_thread(&level), "start"));
  } else {
    LS_TRY(Check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "start"));
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    OutliveDaemon();
    std::atexit([] {
      if (!is_poisoned && !HasLostDaemon()) MPI_Finalize();
    });
  }
  return level >= MPI_THREAD_SERIALIZED
             ? absl::OkStatus()
             : absl::UnimplementedError("this MPI does not allow threads");
}

}  // namespace

absl::Status Check(int code, const char* what) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return absl::UnavailableError(absl::StrCat("MPI's ", what, " failed: ", text.data()));
}

absl::Status InitializeOnce() {
  static const absl::Status outcome = Initialize();
  return outcome;
}

void MarkPoisoned() { is_poisoned = true; }
bool IsPoisoned() { return is_poisoned; }

}  // namespace lockstep::mpi

// A worker calls this before it has other threads, since MPI_Init changes the environment. It also
// calls this before it joins the group, since only the join's deadline can end MPI_Init's wait for
// the other processes. Connect returns any error later.
extern "C" [[gnu::visibility("default")]] void LockstepStartMpi() {
  lockstep::mpi::InitializeOnce().IgnoreError();
}
