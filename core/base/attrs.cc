#include "core/base/attrs.h"

#include "absl/log/check.h"

namespace lockstep {

Attrs::Attrs(std::initializer_list<Map::value_type> entries) : entries_(entries) {}

void Attrs::Set(std::string_view name, Attr value) {
  entries_.insert_or_assign(std::string(name), std::move(value));
}

Attrs Attrs::With(std::string_view name, Attr value) const {
  Attrs copy = *this;
  copy.Set(name, std::move(value));
  return copy;
}

bool Attrs::Has(std::string_view name) const { return entries_.contains(name); }

const Attr& Attrs::Get(std::string_view name) const {
  const auto found = entries_.find(name);
  CHECK(found != entries_.end()) << "no attribute '" << name << "'";
  return found->second;
}

template <typename T>
const T& Attrs::GetAs(std::string_view name) const {
  const T* value = std::get_if<T>(&Get(name));
  CHECK(value != nullptr) << "attribute '" << name << "' has another type";
  return *value;
}

bool Attrs::GetBool(std::string_view name) const { return GetAs<bool>(name); }
int64_t Attrs::GetInt(std::string_view name) const { return GetAs<int64_t>(name); }
double Attrs::GetFloat(std::string_view name) const { return GetAs<double>(name); }
const std::string& Attrs::GetString(std::string_view name) const {
  return GetAs<std::string>(name);
}
const Ints& Attrs::GetInts(std::string_view name) const { return GetAs<Ints>(name); }
const Floats& Attrs::GetFloats(std::string_view name) const { return GetAs<Floats>(name); }
const Strings& Attrs::GetStrings(std::string_view name) const { return GetAs<Strings>(name); }

}  // namespace lockstep
