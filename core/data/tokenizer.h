// A Hugging Face tokenizer, as plain data. Only transformers interprets its files.

#ifndef LOCKSTEP_CORE_DATA_TOKENIZER_H_
#define LOCKSTEP_CORE_DATA_TOKENIZER_H_

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "core/base/attrs.h"
#include "core/files/input_file.h"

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
  InputFile file;
};

// kRows is one text of JSON lines: the most tokens in a row, or 0 for the tokenizer's own limit,
// and then an array of one or two strings for each row.
enum class TextForm { kPlain, kChat, kRows };

// What comes before the ids of a conversation. python/lockstep/chat_files.py writes it.
struct ChatHead {
  static constexpr uint32_t kTrained = 1U << 31;  // This bit is set in the ids of an answer.

  uint64_t hash;    // Of its messages. Saved runs depend on it.
  uint32_t tokens;  // How many ids follow.
  uint32_t file;    // The index of its NamedText.
  uint32_t line;
  uint32_t item;  // Its place in a JSON array, from 1, or else 0.
};

// What comes before the ids of a row of a table. python/lockstep/text_rows.py writes it.
struct RowHead {
  static constexpr int kTypeShift = 28;  // An id's bits from this one up hold its token type.

  uint32_t tokens;  // How many ids follow.
  // A hash of its texts. Saved runs depend on it.
  uint32_t low_hash;
  uint32_t high_hash;
};

// Writes the ids of all the texts. A plain text's are followed by the end token, and each
// conversation's are preceded by a ChatHead. Then come a newline and a JSON object that has none.
// It gives `bytes_per_id` (2 or 4, and always 4 for chats), `end_ids` and `class_name`. It may also
// give `notes` for the user, and the `chat_template` that stood in for a missing one.
//
// For kRows, each row's ids have 4 bytes and follow a RowHead. The object also gives `pad_id`,
// `pad_type`, `pads_left`, the `limit` that rows were cut to, how many were `cut`, and `first_cut`.
using Tokenize =
    std::function<absl::Status(const Tokenizer&, TextForm, std::span<const NamedText>, ByteSink)>;

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_TOKENIZER_H_
