// The format image_folder. Only the listing is kept; an image is decoded whenever it is read.

#include "core/data/formats/image/image_folder.h"

#include <algorithm>

#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/data/formats/image/decode.h"
#include "core/data/formats/image/listing.h"
#include "core/data/formats/image/resize.h"
#include "core/data/formats/string_list.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultSize = 224;

struct Listing {
  fs::path root;
  StringList images;

  std::string PathOf(int64_t sample) const { return root / images[sample]; }
};

class ImageColumn : public StoredColumn {
 public:
  ImageColumn(const DataSource& source, const Shape& sample, Listing listing)
      : StoredColumn(source.path, Batched(listing.images.size(), sample)),
        options_(source.image),
        listing_(std::move(listing)) {}

  bool decodes() const override { return true; }

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    LS_TRY_ASSIGN(const Image whole, Decode(sample));
    const Image image = ResizeAndCrop(whole, shape()[2], shape()[3]);
    const int64_t plane = image.height * image.width;
    WithType(dtype, out, [&]<typename T>(T* values) {
      for (int64_t channel = 0; channel < image.channels; ++channel) {
        const int64_t end = std::min(elements.end - channel * plane, plane);
        for (int64_t i = std::max<int64_t>(elements.begin - channel * plane, 0); i < end; ++i) {
          *values++ = static_cast<T>(image.pixels[i * image.channels + channel] / 255.0F);
        }
      }
    });
    return absl::OkStatus();
  }

  absl::Status CheckSample(int64_t sample, const ValueRule& rule) const override {
    if (rule.dtype == DType::kF32) return Decode(sample).status();
    return Invalid(source(), " holds images, but the model reads its inputs as ids");
  }

  // Hashes the file's bytes and the alpha setting. With the column's shape, they decide the pixels.
  uint64_t HashSample(int64_t sample) const override {
    return Derive(HashBytes(ReadFile(listing_.PathOf(sample), kMaxImageFileBytes).value_or("")),
                  static_cast<uint64_t>(options_.alpha));
  }

 private:
  absl::StatusOr<Image> Decode(int64_t sample) const {
    const std::string path = listing_.PathOf(sample);
    LS_TRY_ASSIGN(const std::string file, ReadFile(path, kMaxImageFileBytes));
    return At(path, DecodeImage(file, options_));
  }

  ImageOptions options_;
  Listing listing_;
};

// An image's class is the first folder of its path.
class ClassColumn : public StoredColumn {
 public:
  using Numbers = std::map<std::string, int64_t, std::less<>>;

  ClassColumn(Listing listing, Numbers numbers)
      : StoredColumn(listing.root, {listing.images.size()}),
        listing_(std::move(listing)),
        numbers_(std::move(numbers)) {}

  absl::Status Read(int64_t sample, Range /*elements*/, DType dtype, void* out) const override {
    const std::string_view path = listing_.images[sample];
    const auto found = numbers_.find(path.substr(0, path.find('/')));
    if (found == numbers_.end()) return Invalid(source(), " changed while it was being listed");
    WithType(dtype, out, [&]<typename T>(T* value) { *value = static_cast<T>(found->second); });
    return absl::OkStatus();
  }

  std::string Locate(int64_t sample, int64_t /*element*/) const override {
    return "the class of " + listing_.PathOf(sample);
  }

 private:
  Listing listing_;
  Numbers numbers_;
};

Shape SampleShape(const FormatContext& context) {
  const ImageOptions& options = context.source.image;
  if (options.size.size() == 2) return {options.channels, options.size[0], options.size[1]};
  const Shape& trained = context.record.input_shape;
  if (trained.size() == 3) return {options.channels, trained[1], trained[2]};
  const int64_t size = context.spec.image_size.value_or(kDefaultSize);
  return {options.channels, size, size};
}

absl::StatusOr<ClassColumn::Numbers> NumberClasses(const FormatContext& context) {
  const std::string& root = context.source.path;
  const auto write_classes = [&](ByteSink add) -> absl::Status {
    LS_TRY_ASSIGN(const Strings found, ListClasses(root));
    for (const std::string& name : found) LS_TRY(add(name));
    return absl::OkStatus();
  };
  LS_TRY_ASSIGN(const StringList folders,
                StringList::Derive("classes " + context.cache_key, context.files, write_classes));
  if (context.fits_schema && folders.size() < 2) {
    return Invalid(root, " has only the folder '", folders[0],
                   "'; name the folder that has one for each class");
  }
  Strings& names = context.record.class_names;
  for (int64_t i = 0; context.fits_schema && i < folders.size(); ++i)
    names.emplace_back(folders[i]);
  ClassColumn::Numbers numbers;
  for (int64_t i = 0; i < std::ssize(names); ++i) numbers.emplace(names[i], i);
  for (int64_t i = 0; i < folders.size(); ++i) {
    if (numbers.contains(folders[i])) continue;
    return Invalid(root, ": the folder '", folders[i], "' is not a class of the training data; ",
                   Suggest(folders[i], names));
  }
  return numbers;
}

// The inputs of a prediction may be a single file.
absl::StatusOr<Listing> List(const FormatContext& context) {
  const DataSource& source = context.source;
  const fs::path path = source.path;
  std::error_code ignored;
  const bool is_file = !source.has_targets && fs::is_regular_file(path, ignored);
  Listing listing = {is_file ? path.parent_path() : path};
  LS_TRY_ASSIGN(listing.images,
                StringList::Derive(context.cache_key, context.files, [&](ByteSink add) {
                  return is_file ? add(path.filename().string())
                                 : ListImages(path, source.has_targets, context.notes, add);
                }));
  return listing;
}

}  // namespace

absl::StatusOr<Dataset> OpenImageFolder(const FormatContext& context) {
  const DataSource& source = context.source;
  ClassColumn::Numbers numbers;
  if (source.has_targets) {
    LS_TRY_ASSIGN(numbers, At(source.origin, NumberClasses(context)));
  }
  LS_TRY_ASSIGN(const Listing listing, At(source.origin, List(context)));
  Dataset dataset = {.inputs =
                         std::make_shared<ImageColumn>(source, SampleShape(context), listing)};
  if (source.has_targets) {
    dataset.targets = std::make_shared<ClassColumn>(listing, std::move(numbers));
  } else {
    dataset.ids = [images = listing.images](int64_t sample) { return images[sample]; };
  }
  return dataset;
}

}  // namespace lockstep
