#ifndef LOCKSTEP_CORE_FILES_GUARDED_COPY_H_
#define LOCKSTEP_CORE_FILES_GUARDED_COPY_H_

#include <string_view>

namespace lockstep {

// Copies bytes out of a mapped file. Returns false where memcpy would end the process with SIGBUS,
// as when the file has been shortened or its server has lost it. The first call installs a handler
// for that signal, which passes any other SIGBUS on to the handler that it replaced.
bool GuardedCopy(std::string_view mapped, char* out);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_FILES_GUARDED_COPY_H_
