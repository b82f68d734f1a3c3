// Made-up data that a small model learns in seconds.

#ifndef LOCKSTEP_LAUNCHER_COMMANDS_SAMPLES_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_SAMPLES_H_

#include <map>
#include <string>

#include "core/base/status.h"

namespace lockstep {

using SampleFiles = std::map<std::string, std::string>;  // Each file's bytes, by its path.

// A CSV file with the columns id, weight, length, colour and kind.
absl::StatusOr<SampleFiles> MakeFruitTable(const std::string& path);
// A folder of PNG files for each of three shapes.
absl::StatusOr<SampleFiles> MakeShapeImages(const std::string& folder);
// A text file of sentences from a small grammar.
absl::StatusOr<SampleFiles> MakeSentences(const std::string& path);
// A chat file of questions about a ferry, which no published model can have heard of.
absl::StatusOr<SampleFiles> MakeFerryChats(const std::string& path);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_SAMPLES_H_
