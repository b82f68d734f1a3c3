// A model's weights mean something only with the tokenizer that they were trained with. This is the
// one place that decides which that is, for training, evaluation, generation and the export.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_TOKENIZER_CHOICE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_TOKENIZER_CHOICE_H_

#include "core/data/data_spec.h"
#include "core/data/tokenizer.h"
#include "core/files/input_files.h"

namespace lockstep {

// Gives the first of these that exists, or else an empty tokenizer:
//   1. The folder `spec.tokenizer`.
//   2. The folder that tools/tokens.py wrote beside the training ids.
//   3. What the run that the weights come from had, which for a run on text may be bytes.
//   4. The pretrained folder's.
// The third comes first unless a new run begins. The answer is kept in `files`, so workers follow
// their launcher whatever has become of those folders.
absl::StatusOr<Tokenizer> ChooseTokenizer(const DataSpec& spec, bool trains, InputFiles& files);

// For weights that come with no tokenizer: fails unless they are known to be a model of bytes, or
// have no more tokens than there are bytes.
absl::Status CheckWeightsTakeBytes(const DataSpec& spec, int64_t vocabulary_size);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_TOKENIZER_CHOICE_H_
