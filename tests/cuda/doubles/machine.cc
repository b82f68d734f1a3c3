#include "tests/cuda/doubles/machine.h"

#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "tests/cuda/doubles/runtime.h"

namespace lockstep::doubles {

std::string_view TakeField(std::string_view& list, char separator) {
  const std::string_view field = list.substr(0, list.find(separator));
  list.remove_prefix(field.size() < list.size() ? field.size() + 1 : field.size());
  return field;
}

std::optional<std::string> Setting(std::string_view key) {
  const char* settings = std::getenv("LOCKSTEP_DOUBLES");
  for (std::string_view rest = settings != nullptr ? settings : ""; !rest.empty();) {
    std::string_view setting = TakeField(rest, ';');
    if (TakeField(setting, '=') == key) return std::string(setting);
  }
  return std::nullopt;
}

int64_t NumberSetting(std::string_view key, int64_t otherwise) {
  const std::optional<std::string> text = Setting(key);
  if (!text) return otherwise;
  int64_t number = 0;
  const char* end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, number);
  if (error != std::errc() || stop != end) Breach(std::string(key) + " is not set to a number");
  return number;
}

bool PathSetting(std::string_view key, int from, int to) {
  const std::string paths = Setting(key).value_or("");
  for (std::string_view rest = paths; !rest.empty();) {
    if (TakeField(rest, ',') == std::to_string(from) + ">" + std::to_string(to)) return true;
  }
  return false;
}

void Breach(std::string_view what) {
  std::fprintf(stderr, "doubles: breach of contract: %s\n", std::string(what).c_str());
  std::abort();
}

}  // namespace lockstep::doubles
