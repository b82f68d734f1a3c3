// A table's column of text, or a pair, as the inputs that a transformers tokenizer gives.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_TEXTS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_TEXTS_H_

#include "core/data/formats/csv/lazy_table.h"
#include "core/data/formats/csv/values.h"

namespace lockstep {

// Gives a data set with the inputs and the fields of the table's rows that are among `samples`.
absl::StatusOr<Dataset> OpenTexts(const FormatContext& context, LazyTable& lazy,
                                  const ValueRows& samples);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_TEXTS_H_
