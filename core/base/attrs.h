// Named settings of an op, a layer, a loss or an optimizer.

#ifndef LOCKSTEP_CORE_BASE_ATTRS_H_
#define LOCKSTEP_CORE_BASE_ATTRS_H_

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace lockstep {

using Ints = std::vector<int64_t>;
using Floats = std::vector<double>;
using Strings = std::vector<std::string>;
using Attr = std::variant<bool, int64_t, double, std::string, Ints, Floats, Strings>;

class Attrs {
 public:
  using Map = std::map<std::string, Attr, std::less<>>;

  Attrs() = default;
  Attrs(std::initializer_list<Map::value_type> entries);

  void Set(std::string_view name, Attr value);
  Attrs With(std::string_view name, Attr value) const;
  bool Has(std::string_view name) const;
  const Map& entries() const { return entries_; }

  // The getters stop the process if the name is absent or holds another type.
  const Attr& Get(std::string_view name) const;
  bool GetBool(std::string_view name) const;
  int64_t GetInt(std::string_view name) const;
  double GetFloat(std::string_view name) const;
  const std::string& GetString(std::string_view name) const;
  const Ints& GetInts(std::string_view name) const;
  const Floats& GetFloats(std::string_view name) const;
  const Strings& GetStrings(std::string_view name) const;

 private:
  template <typename T>
  const T& GetAs(std::string_view name) const;

  Map entries_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_ATTRS_H_
