// Builds command lines.

#ifndef LOCKSTEP_TESTS_CLUSTER_WORDS_H_
#define LOCKSTEP_TESTS_CLUSTER_WORDS_H_

#include <string>

#include "absl/strings/str_split.h"
#include "core/base/attrs.h"

namespace lockstep::test {

inline Strings Words(const std::string& text) {
  return absl::StrSplit(text, ' ', absl::SkipEmpty());
}

inline Strings operator+(Strings first, const Strings& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_CLUSTER_WORDS_H_
