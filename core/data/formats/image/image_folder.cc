// The format image_folder. Only the listing is kept; an image is decoded whenever it is read.

#include "core/data/formats/image/image_folder.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/data/formats/image/classes.h"
#include "core/data/formats/image/image_files.h"
#include "core/data/formats/image/listing.h"
#include "core/data/formats/image/masks.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultSize = 224;

// Puts a level on the scale of 0 to 1.
template <typename Level>
float ValueOfLevel(Level level) {
  return level / static_cast<float>(Raster<Level>::kWhite);
}

class ImageColumn : public StoredColumn {
 public:
  ImageColumn(const std::string& path, const ImageTransform& transform, ImageFiles listing)
      : StoredColumn(path,
                     {listing.names.size(), transform.channels, transform.height, transform.width}),
        transform_(transform),
        listing_(std::move(listing)) {}

  bool decodes() const override { return true; }

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    LS_TRY_ASSIGN(const std::string file, listing_.Read(sample));
    return Write(sample, DecodeAndTransform(file, transform_), elements, dtype, out);
  }

  absl::Status ReadPart(int64_t sample, ChooseBox choose, DType dtype, void* out) const {
    LS_TRY_ASSIGN(const std::string file, listing_.Read(sample));
    return Write(sample, DecodeAndCrop(file, choose, transform_), {0, sample_elements()}, dtype,
                 out);
  }

  std::optional<Levels> levels() const override {
    const auto read = [this](int64_t sample, uint8_t* out) {
      return Read(sample, {0, sample_elements()}, DType::kU8, out);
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
  // For kU8, this writes the levels themselves.
  absl::Status Write(int64_t sample, const absl::StatusOr<Planes>& planes, Range elements,
                     DType dtype, void* out) const {
    if (!planes.ok()) return At(listing_.PathOf(sample), planes.status());
    if (dtype == DType::kU8) {
      const auto* bytes = std::get_if<std::vector<uint8_t>>(&*planes);
      if (bytes == nullptr) return Invalid(listing_.PathOf(sample), " has 16 bits a value");
      std::ranges::copy(*bytes, static_cast<uint8_t*>(out));
      return absl::OkStatus();
    }
    WithType(dtype, out, [&]<typename T>(T* values) {
      const auto write = [&](const auto& levels) {
        std::transform(levels.begin() + elements.begin, levels.begin() + elements.end, values,
                       [](auto level) { return static_cast<T>(ValueOfLevel(level)); });
      };
      std::visit(write, *planes);
    });
    return absl::OkStatus();
  }

  ImageTransform transform_;
  ImageFiles listing_;
};

// An image's class is the first folder of its path.
class ClassColumn : public StoredColumn {
 public:
  ClassColumn(ImageFiles listing, ClassNumbers numbers)
      : StoredColumn(listing.root, {listing.names.size()}),
        listing_(std::move(listing)),
        numbers_(std::move(numbers)) {}

  absl::Status Read(int64_t sample, Range /*elements*/, DType dtype, void* out) const override {
    const std::string_view path = listing_.names[sample];
    const auto found = numbers_.find(path.substr(0, path.find('/')));
    if (found == numbers_.end()) return Invalid(source(), " changed while it was being listed");
    WithType(dtype, out, [&]<typename T>(T* value) { *value = static_cast<T>(found->second); });
    return absl::OkStatus();
  }

  std::string Locate(int64_t sample, int64_t /*element*/) const override {
    return "the class of " + listing_.PathOf(sample);
  }

 private:
  ImageFiles listing_;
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

// A run's targets are either its folders or its masks. The classes of masks have only the names
// that the job gives.
absl::Status SettleKindOfTargets(const FormatContext& context) {
  const bool has_masks = !context.source.masks.empty();
  const Strings& given = context.source.image.classes;
  if (!context.spec.needs_targets && !given.empty())
    return Invalid("the loss reads no targets, so the folders are no classes; remove 'classes'");
  DataRecord& record = context.record;
  if (context.fits_schema) {
    record.images.has_masks = has_masks;
    if (has_masks) record.class_names = given;
  }
  if (has_masks != record.images.has_masks) {
    return Invalid(has_masks ? "the model is trained without masks; remove 'masks'"
                             : "the model is trained with masks; set 'masks'");
  }
  if (!has_masks || given.empty() || given == record.class_names) return absl::OkStatus();
  return Invalid("'classes' differs from the classes that the model is trained with; remove it");
}

// The inputs of a prediction may be a single file.
absl::StatusOr<ImageFiles> List(const FormatContext& context, bool has_classes,
                                const Strings& extensions) {
  const DataSource& source = context.source;
  const fs::path path = source.path;
  std::error_code ignored;
  const bool is_file = !source.has_targets && fs::is_regular_file(path, ignored);
  const std::string key = absl::StrCat(context.cache_key, "\n", absl::StrJoin(extensions, "\t"));
  LS_TRY_ASSIGN(StringList images, StringList::Derive(key, context.files, [&](ByteSink add) {
                  return is_file ? add(path.filename().string())
                                 : ListImages(path, has_classes, extensions, context.notes, add);
                }));
  LS_TRY_ASSIGN(FirstHashes hashes, context.files.HashesOf(key, images.size()));
  return ImageFiles{is_file ? path.parent_path() : path, std::move(images), std::move(hashes)};
}

}  // namespace

absl::StatusOr<Dataset> OpenImageFolder(const FormatContext& context) {
  const DataSource& source = context.source;
  const bool has_masks = source.has_targets && !source.masks.empty();
  const bool has_classes = source.has_targets && !has_masks && context.spec.needs_targets;
  if (source.has_targets) LS_TRY(At(source.origin, SettleKindOfTargets(context)));
  ClassNumbers numbers;
  if (has_classes) {
    LS_TRY_ASSIGN(numbers, At(source.origin, NumberClasses(context)));
  }
  const Attrs settings = context.record.images.SettingsFor(source);
  const Strings extensions =
      settings.Has("extensions") ? settings.GetStrings("extensions") : Strings();
  LS_TRY_ASSIGN(const ImageFiles listing,
                At(source.origin, List(context, has_classes, extensions)));
  const ImageTransform transform = ChooseTransform(context);
  const auto images = std::make_shared<ImageColumn>(source.path, transform, listing);
  Dataset dataset = {.inputs = images};
  dataset.read_input_crop = std::bind_front(&ImageColumn::ReadPart, images);
  if (has_classes) dataset.targets = std::make_shared<ClassColumn>(listing, std::move(numbers));
  if (has_masks)
    LS_TRY(
        At(source.origin, AttachMasks(context, listing, extensions.empty(), transform, dataset)));
  if (!source.has_targets)
    dataset.ids = [names = listing.names](int64_t sample) { return names[sample]; };
  return dataset;
}

}  // namespace lockstep
