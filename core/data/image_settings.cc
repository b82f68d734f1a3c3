#include "core/data/image_settings.h"

#include <algorithm>
#include <utility>

#include "absl/base/no_destructor.h"
#include "core/data/data_record.h"
#include "core/data/format_names.h"

namespace lockstep {

const Params& ImageSettings() {
  using enum ParamType;
  static const absl::NoDestructor<Params> settings(
      Params{{.name = "alpha", .type = kString, .words = {"drop", "white", "black"}},
             {.name = "crop_mode", .type = kString, .words = {"center", "squash"}},
             Optional("crop_pct", kFloat, {0.1, 1}),
             {.name = "crop_rounding", .type = kString, .words = {"nearest", "down"}},
             {.name = "interpolation", .type = kString, .words = {"bilinear", "bicubic"}},
             Optional("extensions", kStrings),
             Optional("channels_last", kBool)});
  return *settings;
}

const Param& ImageSetting(std::string_view name) {
  const auto found = std::ranges::find(ImageSettings(), name, &Param::name);
  CHECK(found != ImageSettings().end()) << name;
  return *found;
}

Attrs ImageRecord::SettingsFor(const DataSource& source) const {
  Attrs all = settings;
  for (const auto& [name, value] : source.image.settings.entries()) all.Set(name, value);
  return all;
}

void ImageRecord::ReadAllFiles() {
  const Attrs before = std::exchange(settings, {});
  for (const auto& [name, value] : before.entries()) {
    if (name != "extensions") settings.Set(name, value);
  }
  cuts_to_8_bits = false;
}

void SettleImageSettings(const DataSpec& spec, DataRecord& record) {
  const bool is_folder = spec.train.format == "image_folder";
  const bool is_array = IsArrayFormat(spec.train.format);
  ImageRecord& images = record.images;
  if (!record.is_adopted && is_folder) images.settings = spec.image_defaults;
  images.settings = images.SettingsFor(spec.train);
  // A job's own statistics are for the values as they are stored.
  if (spec.normalize && !spec.normalize->is_auto()) images.scales_arrays = false;
  if (record.is_adopted || spec.normalize || !spec.image_statistics || (!is_folder && !is_array))
    return;
  record.normalization = spec.image_statistics;
  images.scales_arrays = is_array;
}

}  // namespace lockstep
