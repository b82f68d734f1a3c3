// A job's data as the user describes it. docs/data.md explains the settings.

#ifndef LOCKSTEP_CORE_DATA_DATA_SPEC_H_
#define LOCKSTEP_CORE_DATA_DATA_SPEC_H_

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/attrs.h"
#include "core/data/tokenizer.h"

namespace lockstep {

// Values become (x - mean) / std. Each list has one value, or one per channel or column.
struct Normalization {
  Floats mean;
  Floats std;
  std::string origin;  // Where the user wrote it.

  // Whether both lists are to be measured on the training data.
  bool is_auto() const { return mean.empty(); }
};

// The settings of torchvision's RandomResizedCrop. Each is a least and a greatest value.
struct ResizedCrop {
  std::array<double, 2> scale = {0.08, 1};           // The crop's share of the image's area.
  std::array<double, 2> ratio = {3.0 / 4, 4.0 / 3};  // Its width over its height.
};

struct Augmentation {
  bool flip = false;
  int64_t crop_padding = 0;
  std::string origin;
  std::optional<ResizedCrop> random_resized_crop;
};

// How a table is read, whether it is CSV, JSON Lines or Parquet.
struct CsvOptions {
  enum class Decimal { kAuto, kPoint, kComma };
  enum class Totals { kRefuse, kKeep, kDrop };
  // As a separator, this stands for any run of spaces and tabs.
  static constexpr char kSpaces = ' ';

  Strings target;
  Strings features;  // If empty, all the other columns are features.
  Strings exclude;   // The columns that are left out of "all the other columns".
  Strings categorical;
  std::string id;
  bool fills_missing = false;  // Whether a missing number becomes its column's mean.
  bool drops_missing_targets = false;
  bool has_quotes = true;           // Otherwise a quote is a character like any other.
  Totals totals = Totals::kRefuse;  // What becomes of last rows that look like totals.

  // What is unset among these is inferred from the file.
  std::optional<bool> header;
  Strings columns;  // For a file with no header. If empty, they are named 0, 1 and so on.
  std::optional<char> separator;
  int64_t skip_rows = 0;  // The number of lines at the top that are not read.
  Decimal decimal = Decimal::kAuto;
  std::string encoding;  // For a file with no byte-order mark. Empty means UTF-8.

  Strings text;  // A column of text, or a pair, that is tokenized and stands in for the features.
};

struct ImageOptions {
  Ints size;  // [height, width], or empty for the default.
  int64_t channels = 3;
  Strings classes;  // The folders' names by class number, if the job gives them.
  Attrs settings;   // Those of ImageSettings() that the job gives.
};

// One of a model's several inputs, and the array that holds it.
struct NamedArray {
  std::string name;
  std::string path;
};

struct DataSource {
  std::string format;  // idx, npy, csv, jsonl, parquet, image_folder, text, tokens or chat
  std::string inputs;  // These two are for idx and npy.
  std::string targets;
  std::string origin;
  std::string path;  // For the other formats.
  int64_t sequence_length = 0;
  bool packs = false;  // Whether conversations share rows.
  CsvOptions csv;
  ImageOptions image;

  // If set, the source is this fraction of the training data, held out, and names no files.
  std::optional<double> split;
  std::optional<int64_t> max_samples;
  bool has_targets = true;  // False for the inputs of a prediction, whose targets read as 0.

  // For idx and npy, these stand in for `inputs`. If a prediction sets both, `inputs` is a folder
  // that holds NAME.npy for each name.
  std::vector<NamedArray> named_inputs;
  std::string masks;  // For image_folder: a folder with each image's classes, pixel by pixel.

  // Returns every file, folder and pattern that the source names.
  Strings Paths() const;
};

// Writes the rows of Parquet files, in the form that core/data/formats/csv/cell_table.h describes.
using ConvertParquet = std::function<absl::Status(std::span<const NamedText>, ByteSink)>;

struct DataSpec {
  DataSource train;
  std::optional<DataSource> eval;
  std::optional<Normalization> normalize;
  bool shuffle = true;
  bool drop_last = false;
  std::optional<Normalization> normalize_targets;
  std::optional<Augmentation> augment;

  // What the model's config says of its images, as defaults for the keys of the data.
  std::optional<Normalization> image_statistics;  // On the scale of 0 to 1.
  Ints image_size;
  Attrs image_defaults;  // Some of ImageSettings().
  Strings label_names;   // By the number of the output of the stored weights.

  // Folders that may hold the tokenizer; see ChooseTokenizer. The job names the first as such.
  std::string tokenizer;
  std::string pretrained;
  bool tokenizes = true;  // If false, the job has no tokenizer, and its text is read as bytes.
  // Only the launcher sets this. Its workers inherit the ids.
  Tokenize tokenize;
  // Whether only the data's size matters, so that chats need no tokenizer.
  bool plans_only = false;
  int64_t ignored_target = -100;  // The target that the loss skips.

  // The file with the DataRecord of the run that the job's weights come from, if there is one.
  std::string record;
  bool resumes = false;  // Whether that run is the job's own, which is being resumed.
  bool refits = false;   // Whether classes, columns and statistics are learned in spite of it.

  // If false, the loss reads no targets. A source may then name none, and has a 0 for each sample.
  bool needs_targets = true;
  // The tokens in a row of text if the source gives no sequence_length. 0 leaves it to the data.
  int64_t default_sequence_length = 0;
  ConvertParquet convert_parquet;  // Like `tokenize`, only the launcher sets it.

  struct File {
    std::string origin;
    std::string path;
  };
  // Returns the file that a key of JobData::Fingerprints stands for, to name it in a message.
  File FileOf(std::string_view fingerprint) const;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_DATA_SPEC_H_
