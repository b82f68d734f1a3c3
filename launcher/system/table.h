#ifndef LOCKSTEP_LAUNCHER_SYSTEM_TABLE_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_TABLE_H_

#include <ostream>
#include <vector>

#include "core/base/attrs.h"

namespace lockstep {

// Prints rows in columns that are two spaces apart. Those from `first_number` on are aligned right.
void PrintTable(std::ostream& out, const std::vector<Strings>& rows, size_t first_number = SIZE_MAX,
                std::string_view indent = "");

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_TABLE_H_
