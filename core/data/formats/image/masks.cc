#include "core/data/formats/image/masks.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "core/base/hash.h"
#include "core/base/parallel.h"
#include "core/base/random.h"
#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/data/formats/image/exif.h"
#include "core/data/formats/image/listing.h"
#include "core/data/formats/image/resize.h"
#include "core/data/formats/text_encoding.h"
#include "core/data/stored_column.h"

namespace lockstep {
namespace {

constexpr uint16_t kMaskWhite = 255;

std::span<const uint16_t> ClassesOf(const Mask& mask) {
  return {mask.classes.pixels.get(), static_cast<size_t>(mask.classes.height * mask.classes.width)};
}

absl::StatusOr<Mask> ReadMask(const ImageFiles& masks, int64_t sample) {
  LS_TRY_ASSIGN(const std::string file, masks.Read(sample));
  return At(masks.PathOf(sample), DecodeMask(file));
}

class MaskColumn : public StoredColumn {
 public:
  MaskColumn(ImageFiles images, ImageFiles masks, const ImageTransform& transform, bool is_binary)
      : StoredColumn(masks.root, {masks.names.size(), transform.height, transform.width}),
        images_(std::move(images)),
        masks_(std::move(masks)),
        transform_(transform),
        is_binary_(is_binary) {}

  bool decodes() const override { return true; }

  absl::Status Read(int64_t sample, Range elements, DType dtype, void* out) const override {
    LS_TRY_ASSIGN(const Mask mask, ReadMask(masks_, sample));
    Write(mask, NearestInMiddle(mask.classes.height, mask.classes.width, transform_), elements,
          dtype, out);
    return absl::OkStatus();
  }

  absl::Status ReadPart(int64_t sample, ChooseBox choose, DType dtype, void* out) const {
    LS_TRY_ASSIGN(const Mask mask, ReadMask(masks_, sample));
    Write(mask, NearestInBox(choose(mask.classes.height, mask.classes.width), transform_),
          {0, sample_elements()}, dtype, out);
    return absl::OkStatus();
  }

  // Looks at the whole mask, as a random crop may reach any pixel.
  absl::Status CheckSample(int64_t sample, const ValueRule& rule) const override {
    LS_TRY_ASSIGN(const Mask mask, ReadMask(masks_, sample));
    const std::span<const uint16_t> levels = ClassesOf(mask);
    for (int64_t i = 0; i < std::ssize(levels); ++i) {
      const uint16_t level = levels[i];
      if (i > 0 && level == levels[i - 1]) continue;
      const bool is_stray = is_binary_ && level != 0 && level != kMaskWhite;
      if (!is_stray && rule.Allows(ClassOf(level))) continue;
      const bool may_be_void = level == kMaskWhite && !is_binary_ && rule.exception;
      return Invalid(
          masks_.PathOf(sample), ": the pixel at x ", i % mask.classes.width, ", y ",
          i / mask.classes.width, " holds ", level, ", but ",
          is_stray ? "the training masks are taken to hold only 0 and 255; save it with just those"
                   : rule.explanation,
          may_be_void ? ". If it marks pixels with no class, set loss.ignore_index: 255" : "");
    }
    return CheckCoversImage(sample, mask);
  }

  std::string Locate(int64_t sample, int64_t /*element*/) const override {
    return masks_.PathOf(sample);
  }

  uint64_t HashSample(int64_t sample) const override {
    return Derive(HashBytes(masks_.Read(sample).value_or("")), is_binary_ ? 1 : 0);
  }

 private:
  int32_t ClassOf(uint16_t level) const { return is_binary_ && level == kMaskWhite ? 1 : level; }

  void Write(const Mask& mask, const NearestPixels& nearest, Range elements, DType dtype,
             void* out) const {
    WithType(dtype, out, [&]<typename T>(T* values) {
      int64_t y = elements.begin / transform_.width;
      int64_t x = elements.begin % transform_.width;
      for (int64_t i = 0; i < elements.size(); ++i) {
        values[i] = static_cast<T>(ClassOf(*mask.classes.at(nearest.rows[y], nearest.columns[x])));
        if (++x < transform_.width) continue;
        x = 0;
        ++y;
      }
    });
  }

  // Some programs for labelling show an image upright, and others as it is stored.
  absl::Status CheckCoversImage(int64_t sample, const Mask& mask) const {
    LS_TRY_ASSIGN(const std::string file, images_.Read(sample));
    LS_TRY_ASSIGN(const ImageFrame image, At(images_.PathOf(sample), ReadImageFrame(file)));
    const bool has_its_size =
        image.height == mask.classes.height && image.width == mask.classes.width;
    const bool size_tells =
        has_its_size && SwapsAxes(image.orientation) && image.height != image.width;
    if (image.orientation != 1 && mask.orientation == 1 && !size_tells) {
      return Invalid(images_.PathOf(sample), " has a tag that turns it, but its mask ",
                     masks_.PathOf(sample), " has none; remove the tag if the mask was drawn ",
                     "without it, or else save the image upright");
    }
    if (has_its_size) return absl::OkStatus();
    return Invalid(masks_.PathOf(sample), " has ", mask.classes.width, " by ", mask.classes.height,
                   " pixels, but ", images_.PathOf(sample), " has ", image.width, " by ",
                   image.height, "; save both at one size");
  }

  ImageFiles images_;
  ImageFiles masks_;
  ImageTransform transform_;
  bool is_binary_;
};

std::string StemOf(std::string_view name) { return ToNfc(name.substr(0, name.rfind('.'))); }

// Gives the sink the name of each image's mask.
absl::Status PairMasks(const ImageFiles& images, const std::filesystem::path& root,
                       bool has_all_images, Strings& notes, ByteSink add) {
  if (std::error_code ignored; std::filesystem::equivalent(root, images.root, ignored))
    return Invalid("'masks' and 'path' are the same folder; keep the masks in one of their own");
  struct Found {
    std::string name;
    bool is_paired = false;
  };
  std::map<std::string, Found> masks;
  LS_TRY(ListImages(root, /*has_classes=*/false, {}, notes, [&](std::string_view name) {
    const auto [other, is_new] = masks.emplace(StemOf(name), Found{std::string(name)});
    if (is_new) return absl::OkStatus();
    return Invalid(root.string(), " has both ", other->second.name, " and ", name, "; keep one");
  }));
  for (int64_t sample = 0; sample < images.names.size(); ++sample) {
    const std::string stem = StemOf(images.names[sample]);
    const auto found = masks.lower_bound(stem);
    if (found == masks.end() || found->first != stem) {
      const bool is_near = found != masks.end() && found->first.starts_with(stem);
      return Invalid(
          images.PathOf(sample), " has no mask such as ", (root / stem).string(),
          ".png; add it, or remove the image",
          is_near ? absl::StrCat(". If it is ", found->second.name, ", rename that") : "");
    }
    found->second.is_paired = true;
    LS_TRY(add(found->second.name));
  }
  for (const auto& [stem, mask] : masks) {
    if (mask.is_paired || !has_all_images) continue;
    return Invalid((root / mask.name).string(), " is the mask of no image in ",
                   images.root.string(), "; add the image, or remove the mask");
  }
  return absl::OkStatus();
}

// Whether evenly spaced masks hold both 0 and 255, and nothing else. 255 cannot then mark pixels to
// ignore, since a single class would be left.
absl::StatusOr<bool> AreMasksBinary(const ImageFiles& masks) {
  constexpr int64_t kMostSurveyed = 1024;
  const int64_t count = std::min(masks.names.size(), kMostSurveyed);
  std::atomic<bool> has_white = false;
  std::atomic<bool> has_others = false;
  LS_TRY(ParallelFor(count, ShareOfCores(), [&](int64_t i) -> absl::Status {
    if (has_others) return absl::OkStatus();
    LS_TRY_ASSIGN(const Mask mask, ReadMask(masks, i * masks.names.size() / count));
    const auto is_other = [](uint16_t level) { return level != 0 && level != kMaskWhite; };
    if (std::ranges::any_of(ClassesOf(mask), is_other)) has_others = true;
    if (std::ranges::max(ClassesOf(mask)) == kMaskWhite) has_white = true;
    return absl::OkStatus();
  }));
  return has_white && !has_others;
}

}  // namespace

absl::Status AttachMasks(const FormatContext& context, const ImageFiles& images,
                         bool has_all_images, const ImageTransform& transform, Dataset& dataset) {
  const std::string& root = context.source.masks;
  const std::string key = "masks " + context.cache_key;
  LS_TRY_ASSIGN(StringList names, StringList::Derive(key, context.files, [&](ByteSink add) {
                  return PairMasks(images, root, has_all_images, context.notes, add);
                }));
  LS_TRY_ASSIGN(FirstHashes hashes, context.files.HashesOf(key, names.size()));
  ImageFiles masks = {root, std::move(names), std::move(hashes)};
  ImageRecord& record = context.record.images;
  if (context.fits_schema) {
    const auto write_kind = [&](ByteSink write) -> absl::Status {
      LS_TRY_ASSIGN(const bool is_binary, AreMasksBinary(masks));
      if (is_binary) context.notes.push_back(root + " holds only 0 and 255, so 255 is class 1");
      return write(is_binary ? "binary" : "classes");
    };
    LS_TRY_ASSIGN(const auto kind, context.files.Derive("kind of " + key, write_kind));
    record.has_binary_masks = kind->bytes() == "binary";
  }
  const auto column =
      std::make_shared<MaskColumn>(images, std::move(masks), transform, record.has_binary_masks);
  dataset.targets = column;
  dataset.read_target_crop = std::bind_front(&MaskColumn::ReadPart, column);
  return absl::OkStatus();
}

}  // namespace lockstep
