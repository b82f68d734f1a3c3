#include "core/data/formats/string_list.h"

#include <cstring>

namespace lockstep {
namespace {

using Length = uint32_t;

std::string_view StringAt(const Mapping& strings, uint64_t start) {
  Length length = 0;
  std::memcpy(&length, strings.data() + start, sizeof(length));
  return strings.bytes().substr(start + sizeof(length), length);
}

}  // namespace

absl::StatusOr<StringList> StringList::Derive(std::string_view cache_key, InputFiles& files,
                                              absl::FunctionRef<absl::Status(ByteSink)> write) {
  StringList list;
  const auto write_strings = [&](ByteSink file) {
    return write([&](std::string_view text) {
      const auto length = static_cast<Length>(text.size());
      LS_TRY(file(BytesOf(std::span(&length, 1))));
      return file(text);
    });
  };
  const auto write_starts = [&](ByteSink file) {
    for (uint64_t start = 0; start < list.strings_->bytes().size();
         start += sizeof(Length) + StringAt(*list.strings_, start).size()) {
      LS_TRY(file(BytesOf(std::span(&start, 1))));
    }
    return absl::OkStatus();
  };
  LS_TRY_ASSIGN(list.strings_, files.Derive(absl::StrCat("strings ", cache_key), write_strings));
  LS_TRY_ASSIGN(list.starts_, files.Derive(absl::StrCat("starts ", cache_key), write_starts));
  return list;
}

std::string_view StringList::operator[](int64_t index) const {
  return StringAt(*strings_, ValuesIn<uint64_t>(*starts_)[index]);
}

}  // namespace lockstep
