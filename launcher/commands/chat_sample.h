#ifndef LOCKSTEP_LAUNCHER_COMMANDS_CHAT_SAMPLE_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_CHAT_SAMPLE_H_

#include "core/train/job_plan.h"

namespace lockstep {

// If the job trains on chats, prints the first conversation with its trained part marked. The text
// is decoded from the very ids and targets that the model would get.
absl::Status PrintChatSample(const JobPlan& plan);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_CHAT_SAMPLE_H_
