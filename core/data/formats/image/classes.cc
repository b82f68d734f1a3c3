#include "core/data/formats/image/classes.h"

#include <algorithm>
#include <set>

#include "core/base/text.h"
#include "core/data/formats/image/listing.h"
#include "core/data/formats/string_list.h"
#include "core/data/formats/text_encoding.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

constexpr size_t kMostClassesListed = 8;

// Gives the names in their composed form, each only the first time that it comes.
Strings Distinct(const Strings& names) {
  Strings distinct;
  std::set<std::string> seen;
  for (const std::string& name : names) {
    if (const auto [composed, is_new] = seen.insert(ToNfc(name)); is_new) {
      distinct.push_back(*composed);
    }
  }
  return distinct;
}

bool AreSameInAnyOrder(Strings a, Strings b) {
  std::ranges::sort(a);
  std::ranges::sort(b);
  return a == b;
}

absl::Status FitClasses(const FormatContext& context, const Strings& folders) {
  const Strings& given = context.source.image.classes;
  const Strings published = Distinct(context.spec.label_names);
  Strings& names = context.record.class_names;
  names = Distinct(given.empty() ? folders : given);
  if (names.size() < given.size()) return Invalid("'classes' names a class twice; remove one");
  if (names.size() < 2) {
    return given.empty() ? Invalid(context.source.path, " has only the folder '", names[0],
                                   "'; name the folder that has one for each class")
                         : Invalid("'classes' has only one name; list all the classes");
  }
  const bool are_published = AreSameInAnyOrder(names, published);
  if (are_published && !given.empty() && names != published) {
    return Invalid("'classes' has another order than the model's labels (",
                   ListFirst(published, kMostClassesListed), "); remove it");
  }
  if (are_published) names = published;
  context.record.has_sorted_classes = given.empty() && !are_published;
  return absl::OkStatus();
}

// A record is JSON, in which bytes that are not UTF-8 are replaced.
std::string AsSaved(const std::string& name) {
  using Json = nlohmann::json;
  return Json::parse(Json(name).dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

absl::StatusOr<ClassNumbers> NumberClasses(const FormatContext& context) {
  const std::string& root = context.source.path;
  const auto write_classes = [&](ByteSink add) -> absl::Status {
    LS_TRY_ASSIGN(const Strings found, ListClasses(root));
    for (const std::string& name : found) LS_TRY(add(name));
    return absl::OkStatus();
  };
  LS_TRY_ASSIGN(const StringList listed,
                StringList::Derive("classes " + context.cache_key, context.files, write_classes));
  Strings folders;
  for (int64_t i = 0; i < listed.size(); ++i) folders.emplace_back(listed[i]);
  if (context.fits_schema) LS_TRY(FitClasses(context, folders));

  Strings& names = context.record.class_names;
  const Strings& given = context.source.image.classes;
  if (!given.empty() && Distinct(given) != Distinct(names)) {
    return Invalid("'classes' differs from the classes that the weights were trained with (",
                   ListFirst(names, kMostClassesListed), "); remove it");
  }
  // A name's exact bytes come first, as a saved record may hold both of its forms.
  ClassNumbers known;
  for (int64_t i = 0; i < std::ssize(names); ++i) known.emplace(names[i], i);
  for (int64_t i = 0; i < std::ssize(names); ++i) known.emplace(ToNfc(names[i]), i);
  ClassNumbers numbers;
  for (const std::string& folder : folders) {
    auto found = known.find(folder);
    if (found == known.end()) found = known.find(IsUtf8(folder) ? ToNfc(folder) : AsSaved(folder));
    if (found == known.end()) {
      return Invalid(root, ": the folder '", folder, "' is not ",
                     given.empty() ? "a class of the training data; " : "in 'classes'; ",
                     Suggest(folder, names));
    }
    if (!IsUtf8(folder)) names[found->second] = folder;  // The fingerprint is of its true bytes.
    numbers.emplace(folder, found->second);
  }
  return numbers;
}

}  // namespace lockstep
