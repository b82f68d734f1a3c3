// Under ThreadSanitizer, abseil's headers call a function that its prebuilt library lacks. gRPC's
// headers use that mutex.

#ifdef __SANITIZE_THREAD__
#include "absl/synchronization/mutex.h"

void absl::Mutex::Dtor() {}
#endif
