#include "launcher/predict_command.h"

namespace lockstep {

ExitCode PredictCommand(Registry&, const JobOptions&, const PredictOptions&) {
  return ExitCode::kFailed;
}

}  // namespace lockstep
