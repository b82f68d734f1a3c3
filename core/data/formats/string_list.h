#ifndef LOCKSTEP_CORE_DATA_FORMATS_STRING_LIST_H_
#define LOCKSTEP_CORE_DATA_FORMATS_STRING_LIST_H_

#include "core/files/input_files.h"

namespace lockstep {

// A list of strings in derived files, so that its length costs no private memory.
class StringList {
 public:
  // `write` gives its sink one whole string at a time. See InputFiles::Derive.
  static absl::StatusOr<StringList> Derive(std::string_view cache_key, InputFiles& files,
                                           absl::FunctionRef<absl::Status(ByteSink)> write);

  int64_t size() const { return std::ssize(ValuesIn<uint64_t>(*starts_)); }
  std::string_view operator[](int64_t index) const;

 private:
  std::shared_ptr<const Mapping> strings_;  // Each string follows its length.
  std::shared_ptr<const Mapping> starts_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_STRING_LIST_H_
