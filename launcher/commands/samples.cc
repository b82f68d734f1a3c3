#include "launcher/commands/samples.h"

#include <png.h>

#include <array>
#include <cmath>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/base/attrs.h"
#include "core/base/random.h"

namespace lockstep {
namespace {

constexpr int kFruits = 600;
constexpr int kImagesPerShape = 80;
constexpr int kImageSide = 32;
constexpr int kSentences = 2000;

// Gives the same random numbers every time.
class Draws {
 public:
  double Between(double low, double high) {
    return low + (high - low) * ToUnitInterval(Derive(0, count_++));
  }
  // Bell-shaped, and at most `spread` from `middle`.
  double Around(double middle, double spread) {
    const double first = Between(-spread, spread);
    return middle + (first + Between(-spread, spread)) / 2;
  }
  std::string OneOf(const Strings& words) { return words[Derive(0, count_++) % words.size()]; }

 private:
  uint64_t count_ = 0;
};

struct Shape2d {
  const char* name;
  bool (*covers)(double x, double y);  // x and y run from -1 to 1 across the shape.
};

absl::StatusOr<std::string> EncodePng(const std::vector<uint8_t>& rgb) {
  png_image image = {.version = PNG_IMAGE_VERSION,
                     .width = kImageSide,
                     .height = kImageSide,
                     .format = PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&image, bytes.data(), &size, /*convert_to_8_bit=*/0, rgb.data(),
                                /*row_stride=*/0, /*colormap=*/nullptr) == 0) {
    return absl::InternalError(absl::StrCat("cannot make a PNG file: ", image.message));
  }
  bytes.resize(size);
  return bytes;
}

// A bright shape, of any colour, size and place, on a dark ground.
std::vector<uint8_t> Draw(const Shape2d& shape, Draws& draws) {
  const double radius = draws.Between(7, 12);
  const double middle_x = draws.Between(radius, kImageSide - radius);
  const double middle_y = draws.Between(radius, kImageSide - radius);
  std::array<uint8_t, 3> ink{};
  std::array<uint8_t, 3> ground{};
  for (uint8_t& value : ink) value = static_cast<uint8_t>(draws.Between(130, 256));
  for (uint8_t& value : ground) value = static_cast<uint8_t>(draws.Between(0, 70));
  std::vector<uint8_t> rgb;
  for (int row = 0; row < kImageSide; ++row) {
    for (int column = 0; column < kImageSide; ++column) {
      const double x = (column + 0.5 - middle_x) / radius;
      const double y = (row + 0.5 - middle_y) / radius;
      const auto& colour = std::abs(x) < 1 && std::abs(y) < 1 && shape.covers(x, y) ? ink : ground;
      rgb.insert(rgb.end(), colour.begin(), colour.end());
    }
  }
  return rgb;
}

}  // namespace

absl::StatusOr<SampleFiles> MakeFruitTable(const std::string& path) {
  struct Fruit {
    const char* kind;
    double grams;
    double centimetres;
    Strings colours;
  };
  const std::array<Fruit, 3> fruits = {{{"apple", 170, 7, {"red", "red", "green", "yellow"}},
                                        {"lemon", 105, 8, {"yellow", "yellow", "green"}},
                                        {"pear", 180, 10, {"green", "green", "yellow", "red"}}}};
  Draws draws;
  std::string table = "id,weight,length,colour,kind\n";
  for (int i = 0; i < kFruits; ++i) {
    const Fruit& fruit = fruits.at(i % fruits.size());
    const double weight = draws.Around(fruit.grams, 50);
    const double length = draws.Around(fruit.centimetres, 2.2);
    absl::StrAppendFormat(&table, "%d,%.0f,%.1f,%s,%s\n", i + 1, weight, length,
                          draws.OneOf(fruit.colours), fruit.kind);
  }
  return SampleFiles{{path, table}};
}

absl::StatusOr<SampleFiles> MakeShapeImages(const std::string& folder) {
  const std::array<Shape2d, 3> shapes = {
      {{"circle", [](double x, double y) { return x * x + y * y < 1; }},
       {"cross", [](double x, double y) { return std::min(std::abs(x), std::abs(y)) < 0.25; }},
       {"triangle", [](double x, double y) { return 2 * std::abs(x) < y + 1; }}}};
  Draws draws;
  SampleFiles files;
  for (const Shape2d& shape : shapes) {
    for (int i = 0; i < kImagesPerShape; ++i) {
      LS_TRY_ASSIGN(files[absl::StrFormat("%s/%s/%02d.png", folder, shape.name, i)],
                    EncodePng(Draw(shape, draws)));
    }
  }
  return files;
}

absl::StatusOr<SampleFiles> MakeSentences(const std::string& path) {
  const Strings animals = {"cat", "dog", "fox", "goat", "heron", "otter"};
  const std::vector<Strings> grammar = {
      {"The"},
      {"small", "old", "quick", "sleepy", "brown"},
      animals,
      {"sees", "follows", "greets", "finds"},
      {"a"},
      animals,
      {"by the river.\n", "in the garden.\n", "on the hill.\n", "at night.\n"}};
  Draws draws;
  std::string text;
  for (int i = 0; i < kSentences; ++i) {
    for (const Strings& words : grammar) {
      absl::StrAppend(&text, &words == &grammar.front() ? "" : " ", draws.OneOf(words));
    }
  }
  return SampleFiles{{path, text}};
}

absl::StatusOr<SampleFiles> MakeFerryChats(const std::string& path) {
  const std::vector<std::pair<const char*, Strings>> answers = {
      {"I am Puffin, the assistant of the Skerry Island ferry.",
       {"Who are you?", "What is your name?", "Hello! Who am I talking to?"}},
      {"The first ferry leaves at 7:15, from Pier 3.",
       {"When does the first ferry leave?", "How early can I cross?", "Where do I board?"}},
      {"The last ferry back leaves the island at 21:40.",
       {"When is the last ferry?", "How late can I return?", "When must I leave the island?"}},
      {"A return ticket costs 12 crowns, and children travel free.",
       {"How much is a ticket?", "What does the trip cost?", "Do children have to pay?"}},
      {"The crossing takes 25 minutes.",
       {"How long is the crossing?", "How long does the trip take?", "Is it a long ride?"}},
      {"Yes, dogs are welcome on the lower deck.",
       {"Can I bring my dog?", "Are dogs allowed on board?", "May my puppy come along?"}},
      {"No, the island has no roads. Please park behind the lighthouse.",
       {"Can I take my car?", "Does the ferry carry cars?", "May I drive on the island?"}},
      {"The kiosk on board sells cocoa and cinnamon buns.",
       {"Is there anything to eat?", "Can I buy a drink?", "What does the kiosk sell?"}}};
  std::string text;
  for (const auto& [answer, questions] : answers) {
    for (const std::string& question : questions) {
      absl::StrAppend(&text, R"({"messages": [{"role": "user", "content": ")", question,
                      R"("}, {"role": "assistant", "content": ")", answer, "\"}]}\n");
    }
  }
  return SampleFiles{{path, text}};
}

}  // namespace lockstep
