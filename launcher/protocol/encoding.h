// The messages as proto/worker.proto carries them. Only encoding.cc includes the generated header,
// which is slow to compile.

#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_ENCODING_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_ENCODING_H_

#include <optional>
#include <string>
#include <string_view>

#include "launcher/protocol/messages.h"
#include "launcher/protocol/worker_config.h"

namespace lockstep {

// `Message` is WorkerConfig, WorkerMessage, LauncherReply, RankProfile, Findings, BenchTimings,
// LinkSpeeds, StartingPoint, RoundPlan or ProbeResult.
template <typename Message>
std::string EncodeMessage(const Message& message);
template <typename Message>
absl::StatusOr<Message> DecodeMessage(std::string_view bytes);

// A frame is an encoded message with its length before it, for a stream.
std::string Frame(std::string_view encoded);
// Removes the first frame from `stream` and gives its message, unless some of it has yet to come.
std::optional<std::string_view> TakeFrame(std::string_view& stream);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_ENCODING_H_
