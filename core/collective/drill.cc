#include "core/collective/drill.h"

#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/base/params.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

using enum ParamType;

std::map<std::string, Params> ParamsByName(int ranks) {
  const Bounds rank = {0, ranks - 1.0};
  const Bounds bit = {0, 31};
  const Params link = {Required("from", kInt, rank),      Required("to", kInt, rank),
                       Optional("step", kInt, kSize),     Optional("for", kInt, kSize),
                       Optional("transfer", kInt, kSize), Optional("path", kString)};
  Params flip = link;
  flip.push_back({"bit", kInt, 30, bit});
  flip.push_back(Optional("at", kInt, kSizeOrZero));
  return {{"zero-link", link},
          {"stale-link", link},
          {"drop-link", link},
          {"flip-link", flip},
          {"flip-weight",
           {Required("rank", kInt, rank),
            Required("step", kInt, kSize),
            {"bit", kInt, 22, bit},
            Optional("at", kInt, kSizeOrZero),
            Optional("for", kInt, kSize)}},
          {"nan-gradient", {Required("rank", kInt, rank), Required("step", kInt, kSize)}},
          {"wrong-compute",
           {Required("rank", kInt, rank), Optional("step", kInt, kSize), {"bit", kInt, 19, bit}}},
          {"slow",
           {Required("rank", kInt, rank), Required("ms", kInt, kSize),
            Optional("step", kInt, kSize), Optional("for", kInt, kSize)}}};
}

absl::StatusOr<Attrs> ParseSettings(const Params& params, std::string_view text) {
  Attrs given;
  for (const std::string_view setting : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(setting, absl::MaxSplits('=', 1));
    if (given.Has(parts.first)) return Invalid("'", parts.first, "' is repeated");
    int64_t number = 0;
    given.Set(parts.first,
              absl::SimpleAtoi(parts.second, &number) ? Attr(number) : Attr(parts.second));
  }
  return CompleteAttrs(params, given);
}

absl::StatusOr<Drill> Parse(const std::string& text, int ranks) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits(':', 1));
  const std::string& name = parts.first;
  const std::map<std::string, Params> known = ParamsByName(ranks);
  if (!known.contains(name)) {
    Strings names;
    for (const auto& [other, params] : known) names.push_back(other);
    return Invalid("unknown drill '", name, "'; ", Suggest(name, names));
  }
  LS_TRY_ASSIGN(const Attrs attrs, ParseSettings(known.at(name), parts.second));
  const auto number = [&](const char* key) { return attrs.Has(key) ? attrs.GetInt(key) : 0; };
  Drill drill = {.kind = name == "slow"            ? Drill::Kind::kSlow
                         : name == "flip-weight"   ? Drill::Kind::kFlipWeight
                         : name == "wrong-compute" ? Drill::Kind::kWrongCompute
                                                   : Drill::Kind::kNanGradient,
                 .text = text,
                 .rank = static_cast<int>(number("rank")),
                 .step = number("step"),
                 .bit = static_cast<int>(number("bit")),
                 .milliseconds = number("ms")};
  if (attrs.Has("at")) drill.at = number("at");
  if (attrs.Has("for")) drill.lasts_steps = number("for");
  if (!name.ends_with("-link")) return drill;
  if (number("from") == number("to")) return Invalid("'from' and 'to' must be two ranks");
  drill.kind = Drill::Kind::kLink;
  drill.link_fault = *LinkFault::KindNamed(name.substr(0, name.find('-')));
  drill.from = static_cast<int>(number("from"));
  drill.rank = static_cast<int>(number("to"));
  if (attrs.Has("transfer")) drill.only_transfer = number("transfer");
  if (attrs.Has("path")) drill.path = attrs.GetString("path");
  return drill;
}

}  // namespace

absl::StatusOr<Drill> ParseDrill(const std::string& text, int ranks, std::string_view source) {
  return At(absl::StrCat(source, text), Parse(text, ranks));
}

}  // namespace lockstep
