// These are apart from tokenizer.h, since that is a public header and the JSON library is not.

#ifndef LOCKSTEP_CORE_DATA_TOKENIZER_JSON_H_
#define LOCKSTEP_CORE_DATA_TOKENIZER_JSON_H_

#include "core/data/tokenizer.h"
#include "nlohmann/json.hpp"

namespace lockstep {

// An empty tokenizer is null.
nlohmann::json TokenizerToJson(const Tokenizer& tokenizer);
// Throws the library's exceptions. Files that are not a tokenizer's are left out.
Tokenizer TokenizerFromJson(const nlohmann::json& json);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_TOKENIZER_JSON_H_
