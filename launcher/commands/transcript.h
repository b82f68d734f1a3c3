#ifndef LOCKSTEP_LAUNCHER_COMMANDS_TRANSCRIPT_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_TRANSCRIPT_H_

#include <memory>
#include <string>
#include <vector>

#include "core/base/status.h"

namespace lockstep {

// A prompt and its continuation: the tokens that the model sees, and what is printed for them.
class Transcript {
 public:
  enum class Place { kInside, kLast, kEndToken };

  virtual ~Transcript() = default;

  const std::vector<int32_t>& tokens() const { return tokens_; }
  // What is printed before the continuation.
  const std::string& opening() const { return opening_; }

  // Appends a token, and gives what is to be printed next.
  absl::StatusOr<std::string> Add(int32_t token, Place place) {
    tokens_.push_back(token);
    return ShowLast(place);
  }

 protected:
  Transcript(std::vector<int32_t> prompt, std::string opening)
      : tokens_(std::move(prompt)), opening_(std::move(opening)) {}

 private:
  virtual absl::StatusOr<std::string> ShowLast(Place place) = 0;

  std::vector<int32_t> tokens_;
  std::string opening_;
};

absl::StatusOr<std::unique_ptr<Transcript>> TranscriptOfIds(const std::string& ids);  // "1,2,3"
std::unique_ptr<Transcript> TranscriptOfBytes(const std::string& prompt);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_TRANSCRIPT_H_
