#ifndef LOCKSTEP_CORE_PLUGIN_REGISTRY_H_
#define LOCKSTEP_CORE_PLUGIN_REGISTRY_H_

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/status.h"

namespace lockstep {

// Everything that can be chosen by name: ops, kernels, layers, losses, optimizers, devices and
// communicators. An entry is any struct with a `kKind` that names its table.
//
// Fill it first; after that, any number of threads may read it.
class Registry {
 public:
  // If the name is taken, the first entry stays and status() becomes an error.
  template <typename Entry>
  void Add(std::string_view name, Entry entry) {
    AddErased(Entry::kKind, name, std::make_shared<const Entry>(std::move(entry)));
  }

  // Puts `entry` in place of the one that has this name, and destroys that one.
  template <typename Entry>
  void Replace(std::string_view name, Entry entry) {
    entries_.erase({std::string(Entry::kKind), std::string(name)});
    Add(name, std::move(entry));
  }

  // The entry lives as long as the registry. An error suggests the nearest name.
  template <typename Entry>
  absl::StatusOr<const Entry*> Find(std::string_view name) const {
    LS_TRY_ASSIGN(const void* entry, FindErased(Entry::kKind, name));
    return static_cast<const Entry*>(entry);
  }

  // Checks a name. "auto" resolves to the name of the entry with the highest `priority`.
  template <typename Entry>
  absl::StatusOr<std::string> Resolve(std::string_view name) const {
    const std::vector<std::string> names = Names<Entry>();
    if (name == "auto" && !names.empty()) {
      return std::ranges::max(names, {},
                              [&](const auto& n) { return (*Find<Entry>(n))->priority; });
    }
    LS_TRY(Find<Entry>(name).status());
    return std::string(name);
  }

  // Returns an error if a name was added twice.
  const absl::Status& status() const { return status_; }

  // Returns the names of all entries of this type, sorted.
  template <typename Entry>
  std::vector<std::string> Names() const {
    return NamesOf(Entry::kKind);
  }

 private:
  void AddErased(std::string_view kind, std::string_view name, std::shared_ptr<const void> entry);
  absl::StatusOr<const void*> FindErased(std::string_view kind, std::string_view name) const;
  std::vector<std::string> NamesOf(std::string_view kind) const;

  std::map<std::pair<std::string, std::string>, std::shared_ptr<const void>> entries_;
  absl::Status status_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_PLUGIN_REGISTRY_H_
