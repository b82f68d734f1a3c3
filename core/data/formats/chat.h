// The format chat: conversations, of which a model learns the assistant's turns.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CHAT_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CHAT_H_

#include "core/data/formats/format.h"

namespace lockstep {

// Gives one sample for each conversation that has an answer within `sequence_length`, which is the
// samples' width. A conversation ends with its last trained token, and the data set's only field
// holds its length. LayOutRows turns these samples into those that a model gets.
//
// The inputs' HashSample goes by the messages, so no template or length changes it.
absl::StatusOr<Dataset> OpenChat(const FormatContext& context);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CHAT_H_
