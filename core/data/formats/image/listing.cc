#include "core/data/formats/image/listing.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/passing_error.h"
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

// Turns "a.JPG", ".jpg" and "jpg" into "jpg".
std::string LastPart(std::string_view name) {
  return absl::AsciiStrToLower(name.substr(name.rfind('.') + 1));
}

bool IsUnreadableImage(const std::string& extension) {
  return IsOneOf(extension, {"arw",  "avif", "cr2", "cr3", "dcm", "dng", "exr", "gif", "heic",
                             "heif", "hif",  "j2k", "jp2", "jxl", "nef", "orf", "pbm", "pcx",
                             "pgm",  "pnm",  "ppm", "psd", "raf", "rw2", "svg", "tga"});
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
  if (error) return FileError(error, "cannot list the folder " + folder.string());
  std::ranges::sort(entries.folders);
  std::ranges::sort(entries.files);
  return entries;
}

class Walk {
 public:
  Walk(const fs::path& root, bool has_classes, const Strings& extensions, ByteSink add)
      : root_(root), has_classes_(has_classes), is_chosen_(!extensions.empty()), add_(add) {
    if (is_chosen_) extensions_.clear();
    for (const std::string& extension : extensions) extensions_.push_back(LastPart(extension));
  }

  // `prefix` is the folder's path from the root, with its last slash.
  absl::Status Visit(const std::string& prefix, int depth) {
    if (depth > kMaxDepth) {
      return Invalid((root_ / prefix).string(), " lies deeper than the limit of ", kMaxDepth,
                     " folders; does a link lead back up?");
    }
    LS_TRY_ASSIGN(const Entries entries, ReadFolder(root_ / prefix, /*wants_files=*/true));
    const int64_t before = images_;
    for (const std::string& name : entries.files) {
      const bool may_be_sample = (depth > 0 || !has_classes_) && absl::StrContains(name, '.');
      const std::string extension = may_be_sample ? LastPart(name) : "";
      if (std::ranges::count(extensions_, extension) > 0) {
        ++images_;
        LS_TRY(add_(prefix + name));
      } else if (!is_chosen_ && IsUnreadableImage(extension)) {
        return Invalid((root_ / prefix / name).string(), " is an image of a kind that cannot be ",
                       "read; convert such files to JPEG or PNG, or leave them out by naming the ",
                       "kinds to read in data.train, as in extensions: [jpg, jpeg, png]");
      } else if (strays_++ == 0) {
        first_stray_ = prefix + name;
      }
    }
    for (const std::string& name : entries.folders) {
      LS_TRY(Visit(absl::StrCat(prefix, name, "/"), depth + 1));
    }
    if (images_ > before || depth > (has_classes_ ? 1 : 0)) return absl::OkStatus();
    return Invalid((root_ / prefix).string(), " has no files that end in ", ListExtensions(),
                   depth > 0 ? "; add some, or remove the folder" : "");
  }

  void NoteStrays(Strings& notes) const {
    if (strays_ == 0) return;
    notes.push_back(absl::StrCat(root_.string(), ": left out ", Plural(strays_, "file"),
                                 ", such as ", first_stray_, "; only files",
                                 has_classes_ ? " in a class's folder" : "", " that end in ",
                                 ListExtensions(), " are read, and 'extensions' names others"));
  }

 private:
  std::string ListExtensions() const { return "." + absl::StrJoin(extensions_, ", ."); }

  const fs::path& root_;
  bool has_classes_;
  bool is_chosen_;  // Whether the user has named the extensions.
  Strings extensions_ = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "tif", "tiff", "bmp"};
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

absl::Status ListImages(const fs::path& root, bool has_classes, const Strings& extensions,
                        Strings& notes, ByteSink add) {
  Walk walk(root, has_classes, extensions, add);
  LS_TRY(walk.Visit("", 0));
  walk.NoteStrays(notes);
  return absl::OkStatus();
}

}  // namespace lockstep
