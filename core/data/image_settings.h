// How images become a model's inputs. Each setting comes from the job if it gives one, else from
// the record of the run that trained the weights, else from the published model.

#ifndef LOCKSTEP_CORE_DATA_IMAGE_SETTINGS_H_
#define LOCKSTEP_CORE_DATA_IMAGE_SETTINGS_H_

#include <array>
#include <string_view>

#include "core/base/params.h"
#include "core/data/data_spec.h"

namespace lockstep {

// The keys of a source that say how its images are read. All are optional.
const Params& ImageSettings();
const Param& ImageSetting(std::string_view name);

// A model's config gives defaults for these settings, under their names with this prefix.
inline constexpr std::string_view kImagePrefix = "image_";
inline constexpr std::array kPublishedImageSettings = {"alpha", "crop_mode", "crop_pct",
                                                       "crop_rounding", "interpolation"};

// A part of the DataRecord.
struct ImageRecord {
  Attrs settings;               // Some of ImageSettings().
  bool cuts_to_8_bits = false;  // Whether a 16-bit PNG file keeps only its high bytes.
  // Whether an array is read as an image file is, from 0 to 1, to suit the model's statistics.
  bool scales_arrays = false;
  double white = 1;               // The value of a white pixel before normalization.
  bool has_masks = false;         // Whether the targets are a folder of masks.
  bool has_binary_masks = false;  // Whether those hold only 0 and 255, which stands for class 1.

  // Returns the settings for `source`, whose own come first.
  Attrs SettingsFor(const DataSource& source) const;
  // For a new run: takes every kind of file at its full depth, which leaves the scale as it is.
  void ReadAllFiles();
};

struct DataRecord;
// Completes `record` before any source is opened. An adopted record takes no defaults from the
// model.
void SettleImageSettings(const DataSpec& spec, DataRecord& record);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_IMAGE_SETTINGS_H_
