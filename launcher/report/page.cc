#include "launcher/report/page.h"

#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "launcher/report/run_data.h"
#include "launcher/run/report_mark.h"

namespace lockstep {
namespace {

constexpr std::string_view kFrame =
#include "launcher/report/page/frame.html.inc"
    ;
constexpr std::string_view kStyle =
#include "launcher/report/page/style.css.inc"
    ;
constexpr std::string_view kScript =
#include "launcher/report/page/basics.js.inc"
#include "launcher/report/page/chart.js.inc"
#include "launcher/report/page/run.js.inc"
#include "launcher/report/page/tables.js.inc"
// This script comes last, since it calls the others.
#include "launcher/report/page/main.js.inc"
    ;

}  // namespace

std::string FormatPage(const std::vector<NamedHistory>& runs) {
  using Json = nlohmann::json;
  Json data = {{"written", absl::ToUnixSeconds(absl::Now())}, {"runs", Json::array()}};
  for (const auto& [name, history] : runs)
    data["runs"].emplace_back(RunData(history))["name"] = name;
  // Only a `<` can end the script element, and JSON has one only inside a string.
  const std::string text = absl::StrReplaceAll(
      data.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace),
      {{"<", "\\u003c"}});
  return absl::StrCat(kReportMark, absl::StrReplaceAll(kFrame, {{"{{style}}", kStyle},
                                                                {"{{script}}", kScript},
                                                                {"{{data}}", text}}));
}

}  // namespace lockstep
