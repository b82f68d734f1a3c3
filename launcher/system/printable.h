// Keeps users' text from acting on a terminal. Names, values and other machines' messages may hold
// anything, so they are escaped where they are written, and no message has to do it for itself.

#ifndef LOCKSTEP_LAUNCHER_SYSTEM_PRINTABLE_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_PRINTABLE_H_

#include <ostream>
#include <string>
#include <string_view>

namespace lockstep {

// Writes C0 controls other than tab and newline, and bytes that are not UTF-8, as \x1b. Writes DEL,
// C1 controls and bidirectional overrides as \u009b, so JSON keeps its meaning.
std::string Printable(std::string_view text);

// Writes each newline as \n, so that a name in a message cannot pass for a line of its own.
std::string OneLine(std::string_view text);

// Applies Printable to all that goes to std::cout, std::cerr and Abseil's log from here on.
void EscapeStandardStreams();

// Leaves std::cout exact, for data that programs will read, unless it is a terminal.
void KeepStandardOutputExact();

// Writes the codes that erase a terminal's current line. They are not escaped.
std::ostream& EraseLine(std::ostream& out);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_PRINTABLE_H_
