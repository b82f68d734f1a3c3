#include "tests/launcher/manual.h"

#include <regex>

#include "absl/strings/str_split.h"

namespace lockstep::test {

std::map<std::string, std::vector<Passage>> Manual::Pages() const {
  Strings paths = {"README.md"};
  for (const std::filesystem::path& file :
       std::filesystem::recursive_directory_iterator(start_folder_ / "docs")) {
    if (file.extension() == ".md") paths.push_back(file.lexically_relative(start_folder_));
  }
  std::map<std::string, std::vector<Passage>> pages;
  for (const std::string& path : paths) {
    std::vector<Passage>& page = pages[path];
    const Strings pieces = absl::StrSplit(ReadText(start_folder_ / path), "```");
    for (const std::string& piece : pieces) {
      const size_t end = piece.find('\n');
      page.push_back(page.size() % 2 == 0
                         ? Passage{.text = piece}
                         : Passage{true, piece.substr(0, end), piece.substr(end + 1)});
    }
  }
  return pages;
}

std::map<std::string, std::string> Manual::HelpTexts() const {
  const std::string all = Lockstep("--help").out;
  std::map<std::string, std::string> texts = {{"", all}};
  for (const std::string& name : FindAll("\n  ([a-z]+)   ", all)) {
    texts[name] = Lockstep(name + " --help").out;
  }
  return texts;
}

Strings FindAll(const std::string& pattern, const std::string& text) {
  const std::regex expression(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), expression, 1), {}};
}

}  // namespace lockstep::test
