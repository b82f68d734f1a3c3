// Text to ids and back, by transformers' own tokenizers.

#ifndef LOCKSTEP_LAUNCHER_PYTHON_TOKENIZING_H_
#define LOCKSTEP_LAUNCHER_PYTHON_TOKENIZING_H_

#include <span>
#include <vector>

#include "core/data/data_spec.h"
#include "launcher/python/python.h"

namespace lockstep {

// Starts Python and has it load the tokenizer, for the methods `encode` and `decode`.
absl::StatusOr<Python> StartTokenizer(const Tokenizer& tokenizer, std::vector<int> inherited = {});

// A Tokenize. It loads transformers only if the cache has no ids that the same versions of the
// libraries gave for these contents.
absl::Status TokenizeInPython(const Tokenizer& tokenizer, TextForm form,
                              std::span<const NamedText> texts, ByteSink write);

// Gives `spec` the functions by which its formats call Python.
void LetDataUsePython(DataSpec& spec);

// Writes a conversation as lines of text, with its trained part marked. It is cached likewise.
absl::Status ShowChatInPython(const Tokenizer& tokenizer, const std::vector<int32_t>& ids,
                              const std::vector<bool>& is_trained, ByteSink write);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PYTHON_TOKENIZING_H_
