// The format image_folder. Only the listing is kept; an image is decoded whenever it is read.

#include "core/data/formats/image/image_folder.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/data/formats/image/classes.h"
#include "core/data/formats/image/decode.h"
#include "core/data/formats/image/listing.h"
#include "core/data/formats/string_list.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultSize = 224;

struct Listing {
  fs::path root;
  StringList images;
  FirstHashes hashes;  // Of each image's file.

  std::string PathOf(int64_t sample) const { return root / images[sample]; }
  absl::StatusOr<std::string> Read(int64_t sample) const {
    return hashes.ReadWhole(sample, PathOf(sample), kMaxImageFileBytes);
  }
};

// Puts a level on the scale of 0 to 1.
template <typename Level>
float ValueOfLevel(Level level) {
  return level / static_cast<float>(Raster<Level>::kWhite);
}

class ImageColumn : public StoredColumn {
 public:
  ImageColumn(const std::string& path, const ImageTransform& transform, Listing listing)
      : StoredColumn(
            path, {listing.images.size(), transform.channels, transform.height, transform.width}),
        transform_(transform),
        listing_(std::move(listing)) {}

  bool decodes() const override { return true; }

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    LS_TRY_ASSIGN(const Planes planes, ReadPlanes(sample));
    WithType(dtype, out, [&]<typename T>(T* values) {
      const auto write = [&](const auto& levels) {
        std::transform(levels.begin() + elements.begin, levels.begin() + elements.end, values,
                       [](auto level) { return static_cast<T>(ValueOfLevel(level)); });
      };
      std::visit(write, planes);
    });
    return absl::OkStatus();
  }

  std::optional<Levels> levels() const override {
    const auto read = [this](int64_t sample, uint8_t* out) -> absl::Status {
      LS_TRY_ASSIGN(const Planes planes, ReadPlanes(sample));
      const auto* bytes = std::get_if<std::vector<uint8_t>>(&planes);
      if (bytes == nullptr) return Invalid(listing_.PathOf(sample), " has 16 bits a value");
      std::ranges::copy(*bytes, out);
      return absl::OkStatus();
    };
    return Levels{Levels::Tabulate(ValueOfLevel<uint8_t>), read};
  }

  // Decodes the whole image, so that damage is found also where the crop does not reach.
  absl::Status CheckSample(int64_t sample, const ValueRule& rule) const override {
    if (rule.dtype != DType::kF32)
      return Invalid(source(), " holds images, but the model reads its inputs as ids");
    LS_TRY_ASSIGN(const std::string file, listing_.Read(sample));
    return At(listing_.PathOf(sample), DecodeImage(file, transform_).status());
  }

  // Hashes the file's bytes and the alpha setting, so that it is the same image at any crop.
  uint64_t HashSample(int64_t sample) const override {
    return Derive(HashBytes(listing_.Read(sample).value_or("")),
                  static_cast<uint64_t>(transform_.alpha));
  }

 private:
  absl::StatusOr<Planes> ReadPlanes(int64_t sample) const {
    LS_TRY_ASSIGN(const std::string file, listing_.Read(sample));
    return At(listing_.PathOf(sample), DecodeAndTransform(file, transform_));
  }

  ImageTransform transform_;
  Listing listing_;
};

// An image's class is the first folder of its path.
class ClassColumn : public StoredColumn {
 public:
  ClassColumn(Listing listing, ClassNumbers numbers)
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
  ClassNumbers numbers_;
};

Ints ChooseSize(const FormatContext& context) {
  if (!context.source.image.size.empty()) return context.source.image.size;
  const Shape& trained = context.record.input_shape;
  if (trained.size() == 3) return {trained[1], trained[2]};
  return context.spec.image_size.empty() ? Ints(2, kDefaultSize) : context.spec.image_size;
}

ImageTransform ChooseTransform(const FormatContext& context) {
  const Ints size = ChooseSize(context);
  ImageRecord& record = context.record.images;
  const Attrs settings = record.SettingsFor(context.source);
  const auto is = [&](const char* name, const char* word) {
    return settings.Has(name) && settings.GetString(name) == word;
  };
  using enum ImageTransform::Alpha;
  ImageTransform transform = {.channels = context.source.image.channels,
                              .height = size[0],
                              .width = size[1],
                              .alpha = is("alpha", "white")   ? kOnWhite
                                       : is("alpha", "black") ? kOnBlack
                                                              : kDrop,
                              .cuts_to_8_bits = record.cuts_to_8_bits,
                              .squashes = is("crop_mode", "squash"),
                              .is_bicubic = is("interpolation", "bicubic"),
                              .rounds_down = is("crop_rounding", "down")};
  if (settings.Has("crop_pct")) transform.crop_pct = settings.GetFloat("crop_pct");
  // For a crop that is not square, timm scales bilinearly whatever the model says.
  if (context.fits_schema && size[0] != size[1] && !transform.squashes &&
      !context.source.image.settings.Has("interpolation")) {
    transform.is_bicubic = false;
    record.settings.Set("interpolation", std::string("bilinear"));
  }
  return transform;
}

// The inputs of a prediction may be a single file.
absl::StatusOr<Listing> List(const FormatContext& context) {
  const DataSource& source = context.source;
  const fs::path path = source.path;
  std::error_code ignored;
  const bool is_file = !source.has_targets && fs::is_regular_file(path, ignored);
  const Attrs settings = context.record.images.SettingsFor(source);
  const Strings extensions =
      settings.Has("extensions") ? settings.GetStrings("extensions") : Strings();
  const std::string key = absl::StrCat(context.cache_key, "\n", absl::StrJoin(extensions, "\t"));
  LS_TRY_ASSIGN(StringList images, StringList::Derive(key, context.files, [&](ByteSink add) {
                  return is_file
                             ? add(path.filename().string())
                             : ListImages(path, source.has_targets, extensions, context.notes, add);
                }));
  LS_TRY_ASSIGN(FirstHashes hashes, context.files.HashesOf(key, images.size()));
  return Listing{is_file ? path.parent_path() : path, std::move(images), std::move(hashes)};
}

}  // namespace

absl::StatusOr<Dataset> OpenImageFolder(const FormatContext& context) {
  const DataSource& source = context.source;
  ClassNumbers numbers;
  if (source.has_targets) {
    LS_TRY_ASSIGN(numbers, At(source.origin, NumberClasses(context)));
  }
  LS_TRY_ASSIGN(const Listing listing, At(source.origin, List(context)));
  Dataset dataset = {
      .inputs = std::make_shared<ImageColumn>(source.path, ChooseTransform(context), listing)};
  if (source.has_targets) {
    dataset.targets = std::make_shared<ClassColumn>(listing, std::move(numbers));
  } else {
    dataset.ids = [images = listing.images](int64_t sample) { return images[sample]; };
  }
  return dataset;
}

}  // namespace lockstep
