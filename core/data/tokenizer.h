// A Hugging Face tokenizer, as plain data. Only transformers interprets its files.

#ifndef LOCKSTEP_CORE_DATA_TOKENIZER_H_
#define LOCKSTEP_CORE_DATA_TOKENIZER_H_

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "core/base/attrs.h"
#include "core/files/scratch_file.h"

namespace lockstep {

struct Tokenizer {
  // The contents of its files, by their paths in its folder. Empty if there is no tokenizer. The
  // folder's config.json is among them, since transformers may choose the tokenizer's class by it.
  std::map<std::string, std::string> files;
  Ints end_ids;            // The tokens that end a text or an answer.
  std::string class_name;  // The class that transformers chose, if it has been asked.

  bool empty() const { return files.empty(); }
};

// Whether a path in a model's folder is one that transformers reads for the tokenizer alone.
bool IsTokenizerFile(const std::string& name);

struct NamedText {
  std::string_view name;
  std::string_view bytes;
};

// Writes a line of JSON and then the ids of all the texts, each text followed by the end token. The
// line gives `bytes_per_id` (2 or 4), `end_ids` and `class_name`.
using TokenizeTexts =
    std::function<absl::Status(const Tokenizer&, std::span<const NamedText>, ByteSink)>;

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_TOKENIZER_H_
