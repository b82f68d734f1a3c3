#include "launcher/system/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "launcher/system/printable.h"

namespace lockstep {

void PrintTable(std::ostream& out, const std::vector<Strings>& rows, size_t first_number,
                std::string_view indent) {
  std::vector<int> widths;
  for (const Strings& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max<int>(widths[i], row[i].size());
  }
  for (const Strings& row : rows) {
    std::string line(indent);
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&line, "%*s  ", i < first_number ? -widths[i] : widths[i], row[i]);
    }
    out << OneLine(absl::StripTrailingAsciiWhitespace(line)) << "\n";
  }
}

}  // namespace lockstep
