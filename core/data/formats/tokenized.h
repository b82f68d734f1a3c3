// What the formats that read several files, or tokenize them, have in common.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_TOKENIZED_H_
#define LOCKSTEP_CORE_DATA_FORMATS_TOKENIZED_H_

#include <memory>

#include "core/data/formats/format.h"

namespace lockstep {

// Gives the files that the source's path or pattern names. Workers get their launcher's list.
absl::StatusOr<Strings> ListSourceFiles(const FormatContext& context);

struct TokenizedFiles {
  std::shared_ptr<const Mapping> file;  // It starts with the ids.
  DType dtype;                          // kU16 or kU32
  int64_t count;
  Strings notes;
  std::string_view facts;  // The JSON object at the end of `file`.
};

// Calls the job's Tokenize, once on each machine, and adds to the record what transformers said of
// the tokenizer.
absl::StatusOr<TokenizedFiles> TokenizeFiles(const FormatContext& context, TextForm form,
                                             const Strings& paths);
// The same, for a caller whose `tokenize` calls it. See InputFiles::Derive.
absl::StatusOr<TokenizedFiles> DeriveTokenized(const FormatContext& context,
                                               std::string_view cache_key,
                                               absl::FunctionRef<absl::Status(ByteSink)> tokenize);

absl::Status MalformedTokens();

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_TOKENIZED_H_
