#include "core/data/formats/image/listing.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxDepth = 32;

bool IsOneOf(std::string_view word, std::initializer_list<std::string_view> lower_case) {
  return std::ranges::count(lower_case, absl::AsciiStrToLower(word)) > 0;
}

bool IsLitter(const std::string& name) {
  return name.starts_with('.') ||
         IsOneOf(name, {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "lost+found"});
}

bool IsNamedAsImage(const std::string& name) {
  return IsOneOf(fs::path(name).extension().string(), {".jpg", ".jpeg", ".jpe", ".jfif", ".png"});
}

struct Entries {
  Strings folders;
  Strings files;
};

absl::StatusOr<Entries> ReadFolder(const fs::path& folder, bool wants_files) {
  Entries entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    std::string name = at->path().filename();
    std::error_code ignored;  // A broken link is then a file, which is refused when it is read.
    if (IsLitter(name) || at->is_other(ignored)) continue;
    if (at->is_directory(ignored)) {
      entries.folders.push_back(std::move(name));
    } else if (wants_files) {
      entries.files.push_back(std::move(name));
    }
  }
  if (error == std::errc::no_such_file_or_directory) {
    return Invalid(folder.string(),
                   " does not exist; relative paths start at the current directory");
  }
  if (error) return Invalid("cannot list the folder ", folder.string(), ": ", error.message());
  std::ranges::sort(entries.folders);
  std::ranges::sort(entries.files);
  return entries;
}

class Walk {
 public:
  Walk(const fs::path& root, bool has_classes, ByteSink add)
      : root_(root), has_classes_(has_classes), add_(add) {}

  // `prefix` is the folder's path from the root, with its last slash.
  absl::Status Visit(const std::string& prefix, int depth) {
    if (depth > kMaxDepth) {
      return Invalid((root_ / prefix).string(), " lies deeper than the limit of ", kMaxDepth,
                     " folders; does a link lead back up?");
    }
    LS_TRY_ASSIGN(const Entries entries, ReadFolder(root_ / prefix, /*wants_files=*/true));
    const int64_t before = images_;
    for (const std::string& name : entries.files) {
      if (IsNamedAsImage(name) && (depth > 0 || !has_classes_)) {
        ++images_;
        LS_TRY(add_(prefix + name));
      } else if (strays_++ == 0) {
        first_stray_ = prefix + name;
      }
    }
    for (const std::string& name : entries.folders) {
      LS_TRY(Visit(absl::StrCat(prefix, name, "/"), depth + 1));
    }
    if (images_ > before || depth > (has_classes_ ? 1 : 0)) return absl::OkStatus();
    return Invalid((root_ / prefix).string(), " has no .jpg, .jpeg or .png files",
                   depth > 0 ? "; add some, or remove the folder" : "");
  }

  void NoteStrays(Strings& notes) const {
    if (strays_ == 0) return;
    notes.push_back(absl::StrCat(root_.string(), ": left out ", Plural(strays_, "file"),
                                 ", such as ", first_stray_, "; only JPEG and PNG files",
                                 has_classes_ ? " in a class's folder" : "", " are read"));
  }

 private:
  const fs::path& root_;
  bool has_classes_;
  ByteSink add_;
  int64_t images_ = 0;
  int64_t strays_ = 0;
  std::string first_stray_;
};

}  // namespace

absl::StatusOr<Strings> ListClasses(const fs::path& root) {
  LS_TRY_ASSIGN(Entries entries, ReadFolder(root, /*wants_files=*/false));
  const Strings& names = entries.folders;
  if (names.empty()) {
    return Invalid(root.string(), " has no folders; put each class's images in one, as in ",
                   (root / "cat/1.jpg").string());
  }
  const auto names_a_split = [](const std::string& name) {
    return IsOneOf(name, {"train", "training", "val", "valid", "validation", "eval", "test"});
  };
  if (names.size() > 1 && std::ranges::all_of(names, names_a_split)) {
    return Invalid(root.string(), " holds the folders ", names[0], " and ", names[1],
                   ", which are not classes; name one of them as the path");
  }
  return std::move(entries.folders);
}

absl::Status ListImages(const fs::path& root, bool has_classes, Strings& notes, ByteSink add) {
  Walk walk(root, has_classes, add);
  LS_TRY(walk.Visit("", 0));
  walk.NoteStrays(notes);
  return absl::OkStatus();
}

}  // namespace lockstep
