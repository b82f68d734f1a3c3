// Has the Python package turn a pretrained classifier that no family implements into a graph.

#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_IMPORTING_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_IMPORTING_H_

#include "launcher/job_file/job_file.h"

namespace lockstep {

// Gives `file` a graph for the shapes and classes of its data, with the import record. It also
// gives it the pretrained weights, unless it names others. The result is cached by content.
absl::Status ImportPretrained(bool trains, JobFile& file);

// Whether the graph and the import record that `file` has were made for its model and such data.
absl::StatusOr<bool> ImportSuitsData(JobFile file);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_IMPORTING_H_
