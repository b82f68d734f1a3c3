// Properties of each parser: what a writer wrote is read back, and no bytes break a promise.

#include <cstring>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "core/data/formats/image/decode.h"
#include "core/data/formats/token_file.h"
#include "core/tensor/safetensors.h"
#include "tests/data/data_files.h"
#include "tests/fuzz/targets.h"

namespace lockstep::test {
namespace {

constexpr int kTrials = 200;

class Parsers : public DataFiles {
 protected:
  int Below(size_t limit) { return static_cast<int>(random_() % limit); }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

  Ints Numbers(int64_t count, int limit, int least = 0) {
    Ints numbers(count);
    for (int64_t& number : numbers) number = least + Below(limit - least);
    return numbers;
  }

  // Returns random text between two letters, so that no trimming changes it.
  std::string Text() {
    std::string text = "a";
    for (int i = Below(5); i > 0; --i) {
      text += Pick<const char*>(
          {",", ";", "\t", "\"", "\n", " ", ": ", "#", "'", "\\", "[", "\u00e9", "7"});
    }
    return text + "z";
  }

  std::string Mutated(std::string bytes) {
    for (int edits = 1 + Below(3); edits > 0 && !bytes.empty(); --edits) {
      const size_t at = Below(Below(2) == 0 ? bytes.size() : std::min<size_t>(bytes.size(), 64));
      const int kind = Below(5);
      if (kind == 0) bytes[at] = static_cast<char>(random_());
      if (kind == 1) bytes[at] = Pick({'\0', '\xFF', '"', ',', '\n', '9', '[', '*', '-'});
      if (kind == 2) bytes.erase(at, 1 + Below(4));
      if (kind == 3) bytes.insert(at, bytes.substr(Below(bytes.size()), 1 + Below(16)));
      if (kind == 4) bytes.resize(at);
    }
    return bytes;
  }

  YamlNode Tree(int depth) {
    using enum YamlNode::Kind;
    if (depth == 0) return {.kind = kScalar, .text = Text(), .quoted = Below(2) == 0};
    YamlNode node = {.kind = Pick({kList, kMap})};
    for (int i = Below(4); i > 0; --i) {
      node.children.push_back(Tree(Below(depth)));
      if (node.is(kMap)) node.children.back().key = absl::StrCat(Text(), i);
    }
    return node;
  }

  static bool Same(const YamlNode& a, const YamlNode& b) {
    return a.kind == b.kind && a.key == b.key && a.text == b.text &&
           std::ranges::equal(a.children, b.children, Same);
  }

  static Floats ReadArray(const std::string& format, const std::string& file) {
    WriteText("a", file);
    return Flat(
        *Must(Open("train: {format: " + format + ", inputs: a, targets: a}")).train->targets);
  }

  std::mt19937_64 random_ = SeededRandom();
};

TEST_F(Parsers, MutatedFilesAreReadOrRefusedWithAMessage) {
  for (const auto& [name, target] : FuzzTargets()) {
    int refused = 0;
    for (const std::string& sample : target.samples) {
      ASSERT_OK(target.parse(sample)) << name;
      for (int trial = 0; trial < (IsLongRun() ? 100'000 : 1000); ++trial) {
        const absl::Status status = target.parse(Mutated(sample));
        if (status.ok()) continue;
        ++refused;
        ASSERT_TRUE(absl::IsInvalidArgument(status) || absl::IsNotFound(status)) << status;
        ASSERT_GT(status.message().size(), 15) << status;
      }
    }
    EXPECT_GT(refused, 100) << name;
  }
}

TEST_F(Parsers, CsvInAnyDialectReadsBack) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::string separator = Pick<const char*>({",", ";", "\t", "|"});
    const std::string line_end = Pick<const char*>({"\n", "\r\n", "\r"});
    const char* mark = Pick({".", ","});
    const auto line = [&](const Strings& cells) {
      Strings written = cells;
      for (std::string& cell : written) {
        if (Below(3) > 0 && cell.find_first_of(separator + "\"\n") == std::string::npos) continue;
        cell = "\"" + absl::StrReplaceAll(cell, {{"\"", "\"\""}, {"\n", line_end}}) + "\"";
      }
      return absl::StrJoin(written, separator) + line_end + (Below(5) == 0 ? line_end : "");
    };
    const std::string name = Text();
    std::string file = Pick<const char*>({"", "\xEF\xBB\xBF"}) +
                       (Below(2) == 0 ? line({"Report"}) : "") + line({name, "y"});
    Floats numbers;
    Strings labels = {"first", "second"};
    for (int i = Below(8); i > 0; --i) labels.push_back(Text());
    for (const std::string& label : labels) {
      numbers.push_back((Below(40'000) - 20'000) / 4.0);
      file += line(
          {absl::StrReplaceAll(absl::StrFormat("%.2f", numbers.back()), {{".", mark}}), label});
    }
    WriteText("a.csv", file);
    SCOPED_TRACE(file);
    const absl::StatusOr<JobData> opened = Open("train: {format: csv, path: a.csv, target: y}");
    // A cell with a tab and a line end may look like rows that a stray quote has joined.
    const auto is_ambiguous = [&](const std::string& cell) {
      return separator == "\t" && absl::StrContains(cell, '\t') && absl::StrContains(cell, '\n');
    };
    if ((is_ambiguous(name) || std::ranges::any_of(labels, is_ambiguous)) &&
        FailsWith(opened.status(), {"a quote opens here"})) {
      continue;
    }
    const JobData data = Must(opened);
    ASSERT_EQ(data.record.features.at(0).name, name);
    ASSERT_EQ(Flat(*data.train->inputs), numbers);
    const Floats classes = Flat(*data.train->targets);
    for (size_t i = 0; i < labels.size(); ++i) {
      ASSERT_EQ(data.train->class_names.at(static_cast<size_t>(classes[i])), labels[i]);
    }
  }
}

TEST_F(Parsers, NpyOfAnyTypeOrderAndVersionReadsBack) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const Shape shape = Numbers(1 + Below(4), 4, 1);
    const char kind = Pick({'i', 'u', 'f'});
    const int size = kind == 'f' ? Pick({4, 8, 16}) : Pick({1, 2, 4, 8});
    const bool is_big = size < 16 && Below(2) == 0;
    const bool is_fortran = Below(2) == 0;
    const Ints values = Numbers(NumElements(shape), 128, kind == 'u' ? 0 : -128);
    std::string data(values.size() * size, 0);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      int64_t place = 0;  // In Fortran's order.
      for (int64_t axis = std::ssize(shape) - 1, rest = i; axis >= 0; rest /= shape[axis--]) {
        place = place * shape[axis] + rest % shape[axis];
      }
      char* element = &data[(is_fortran ? place : i) * size];
      const auto store = [&](auto value) {
        std::memcpy(element, &value, std::min<size_t>(size, sizeof(value)));
      };
      if (kind != 'f') store(values[i]);
      if (kind == 'f' && size == 4) store(static_cast<float>(values[i]));
      if (kind == 'f' && size == 8) store(static_cast<double>(values[i]));
      if (size == 16) store(static_cast<long double>(values[i]));
      if (is_big) std::reverse(element, element + size);
    }
    Strings entries = {absl::StrFormat("'descr': '%c%c%d'", is_big ? '>' : '<', kind, size),
                       absl::StrCat("'fortran_order': ", is_fortran ? "True" : "False"),
                       "'shape': (" + absl::StrJoin(shape, ", ") + ",)"};
    std::ranges::shuffle(entries, random_);
    const std::string dict = "{" + absl::StrJoin(entries, ", ") + "}";
    ASSERT_EQ(ReadArray("npy", NpyFile(1 + Below(3), dict, data)),
              Floats(values.begin(), values.end()))
        << dict;
  }
}

TEST_F(Parsers, IdxReadsBack) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const Shape shape = Numbers(1 + Below(4), 5, 1);
    const auto [type, size] = Pick<std::pair<char, int>>({{0x09, 1}, {0x0B, 2}, {0x0C, 4}});
    const int limit = size == 1 ? 128 : 32768;
    const Ints values = Numbers(NumElements(shape), limit, -limit);
    ASSERT_EQ(ReadArray("idx", IdxFile(type, shape, EncodeIntegers(values, size, true))),
              Floats(values.begin(), values.end()));
  }
}

TEST_F(Parsers, TokensOfAnyVocabularyReadBack) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const int vocabulary = Pick({2, 4, 65, 256, 50257, 65536, 200'000});
    const Ints tokens = Numbers(Below(1000), vocabulary);
    const std::string file = vocabulary > 65536 ? TokenFile(tokens, 4)
                             : Below(2) == 0    ? TokenFile(tokens, 2)
                                                : EncodeIntegers(tokens, 2);
    ASSERT_EQ(Array::From(Must(ParseTokenFile(file, file.size()))).values,
              Floats(tokens.begin(), tokens.end()));
  }
}

TEST_F(Parsers, YamlTreesReadBack) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const YamlNode tree = Tree(4);
    const std::string text = FormatYaml(tree);
    ASSERT_TRUE(Same(Must(ParseYaml(text, "a")), tree)) << text;
    const std::string windows = "\xEF\xBB\xBF" + absl::StrReplaceAll(text, {{"\n", "\r\n"}});
    ASSERT_TRUE(Same(Must(ParseYaml(windows, "a")), tree)) << text;
  }
}

TEST_F(Parsers, SafetensorsReadBack) {
  const std::string bytes = EncodeIntegers(Numbers(1000, 256), 1);
  for (int trial = 0; trial < kTrials; ++trial) {
    NamedTensors tensors;
    for (int i = Below(5); i > 0; --i) {
      tensors[Text()] = {{static_cast<DType>(Below(13)), Numbers(Below(4), 4)}, &bytes[Below(500)]};
    }
    const std::string file = SafetensorsFile(tensors).Join();
    const NamedTensors read = Must(ParseSafetensors(file));
    ASSERT_EQ(read.size(), tensors.size());
    for (const auto& [name, view] : tensors) {
      ASSERT_EQ(read.at(name).spec, view.spec);
      ASSERT_EQ(std::memcmp(read.at(name).data, view.data, view.spec.bytes()), 0);
    }
  }
}

TEST_F(Parsers, ImagesOfAnySizeReadBack) {
  for (int trial = 0; trial < kTrials; ++trial) {
    Pixels pixels = {1 + Below(20), 1 + Below(20), 1 + Below(4)};
    const Ints values = Numbers(pixels.height * pixels.width * pixels.channels, 256);
    pixels.bytes = EncodeIntegers(values, 1);
    const bool is_jpeg = pixels.channels % 2 == 1 && Below(2) == 0;
    const auto image = std::get<Raster<uint8_t>>(
        Must(DecodeImage(is_jpeg ? JpegFile(pixels) : PngFile(pixels), {})));
    ASSERT_TRUE(image.height == pixels.height && image.width == pixels.width);
    for (int64_t i = 0; i < image.height * image.width * 3; ++i) {
      ASSERT_NEAR(image.pixels[i],
                  values[i / 3 * pixels.channels + (pixels.channels > 2 ? i % 3 : 0)],
                  is_jpeg ? 6 : 0);
    }
  }
}

}  // namespace
}  // namespace lockstep::test
