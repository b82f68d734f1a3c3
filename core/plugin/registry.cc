#include "core/plugin/registry.h"

#include "core/base/text.h"

namespace lockstep {

void Registry::AddErased(std::string_view kind, std::string_view name,
                         std::shared_ptr<const void> entry) {
  auto& place = entries_[{std::string(kind), std::string(name)}];
  if (place == nullptr) {
    place = std::move(entry);
  } else {
    status_.Update(
        Invalid("there already is a ", kind, " '", name, "'; give this one another name"));
  }
}

absl::StatusOr<const void*> Registry::FindErased(std::string_view kind,
                                                 std::string_view name) const {
  const auto found = entries_.find({std::string(kind), std::string(name)});
  if (found != entries_.end()) return found->second.get();
  return Invalid("unknown ", kind, " '", name, "'; ", Suggest(name, NamesOf(kind)));
}

std::vector<std::string> Registry::NamesOf(std::string_view kind) const {
  std::vector<std::string> names;
  for (const auto& [key, entry] : entries_) {
    if (key.first == kind) names.push_back(key.second);
  }
  return names;
}

}  // namespace lockstep
