// The keys of `data`.

#include "launcher/job_file/data_keys.h"

#include "core/data/format_names.h"
#include "core/data/image_settings.h"
#include "launcher/job_file/key_helpers.h"

namespace lockstep {
namespace {

constexpr Bounds kImageSide = {.min = 1, .max = 16384};
constexpr Bounds kFraction = {0, 1, /*excludes_min=*/true, /*excludes_max=*/true};

Setting MaxSamples() {
  return {Optional("max_samples", kInt, {.min = 1}), "Takes only so many, chosen by the seed."};
}

// These settings have their defaults in DataSource, because data.eval inherits what it leaves out
// from data.train. Each choice lists its words in the order of its enum.
std::vector<Setting> SettingsOfFormat(const std::string& format, bool is_training) {
  const auto training_needs = [&](Param param) {
    param.required = is_training;
    return param;
  };
  const auto path = [](const char* meaning) { return Setting{Required("path", kPath), meaning}; };
  if (IsArrayFormat(format)) {
    return {{Required("inputs", kPath),
             format == "npy"
                 ? "An array whose first axis counts the samples, or a map of several by name."
                 : "An array whose first axis counts the samples."},
            {Required("targets", kPath), "An array with one entry for each of those."},
            {ImageSetting("channels_last"), "Whether images are stored as [N, H, W, C]."}};
  }
  if (format == "image_folder") {
    return {
        path("A folder that holds a folder of images for each class, or any images with masks."),
        {Optional("masks", kPath), "A folder with a mask for each image, of its pixels' classes."},
        {Optional("size", kIntPair, kImageSide), "Images are scaled and cropped to this."},
        {Optional("channels", kInt, {1, 3}), "1 for grey, or 3 for colour."},
        {Optional("classes", kStrings), "The folders' names, in the order of the model's outputs."},
        {ImageSetting("extensions"), "Only files that end in these are read."},
        {ImageSetting("alpha"), "What shows under transparent pixels."},
        {ImageSetting("crop_pct"), "The share of the scaled image that the crop keeps."},
        {ImageSetting("crop_mode"), "squash scales each axis on its own."},
        {ImageSetting("crop_rounding"), "Where a crop starts if the middle is between pixels."},
        {ImageSetting("interpolation"), "The filter that scales the images."}};
  }
  if (format == "chat") {
    return {path("Conversations as JSON Lines or a JSON array, or a pattern for several files."),
            {Optional("sequence_length", kInt, kSize),
             "The most tokens in a row: 2048, or the model's positions if those are fewer."},
            {Optional("pack", kBool), "true puts several conversations in a row."}};
  }
  if (!IsTableFormat(format)) {
    return {path("A file, or a pattern for several."),
            {training_needs(Optional("sequence_length", kInt, kSize)), "Tokens in a sample."}};
  }
  std::vector<Setting> settings = {
      path(format == "csv" ? "A table in a text file."
                           : "A table's file, or a pattern for several."),
      {training_needs(Optional("target", kStrings)), "The columns to predict."},
      {Optional("features", kStrings), "The columns to predict from; by default all others."},
      {Optional("exclude", kStrings), "Columns to leave out, in place of listing features."},
      {Optional("text", kStrings), "A column of text, or a pair, in place of features."},
      {Optional("sequence_length", kInt, kSize), "Tokens in a row of that text."},
      {Optional("id", kString), "A column that names the rows, and is no feature."},
      {Optional("categorical", kStrings), "Columns to take as categories, even if numbers."},
      {Word("missing", {"refuse", "mean"}), "mean fills in a feature's missing numbers."},
      {Word("missing_target", {"refuse", "drop"}), "drop leaves out rows with no target."}};
  if (format == "csv") {
    settings.insert(
        settings.end(),
        {{Word("totals", {"refuse", "keep", "drop"}), "For last rows that look like totals."},
         {Optional("header", kBool), "false if no line names the columns."},
         {Optional("columns", kStrings), "Their names, if header is false; by default 0, 1, ..."},
         {Optional("separator", kString), "auto, one character, tab, or space for runs of them."},
         {Optional("quotes", kBool), "false if a quote is a character like any other."},
         {Optional("skip_rows", kInt, kSizeOrZero), "How many lines at the top are not read."},
         {Word("decimal", {"auto", "point", "comma"}), "The decimal mark."}});
  }
  if (format != "parquet")
    settings.push_back({Optional("encoding", kString), "If it is not UTF-8, as in windows-1252."});
  return settings;
}

}  // namespace

Keys DataKeys() {
  return {{{Flag("shuffle", true), "false keeps the files' order."},
           {Flag("drop_last", false), "Leaves out each epoch's short last batch."},
           {Optional("tokenizer", kString), "A folder or a Hub name, if not model.pretrained's."},
           {Optional("tokenize", kBool), "false reads text as bytes, whatever the model."},
           {Optional("refit", kBool),
            "Learns classes, columns and statistics anew, even if the weights come from a run."}},
          {{"train", "The training data.", kRequired},
           {"eval", "Files like those of train, or {split: 0.1} to hold out a part of them."},
           {"normalize", "Inputs become (x - mean) / std. auto measures the two."},
           {"normalize_targets", "The same for a regression's targets."},
           {"augment", "Random changes to training images."}}};
}

Param FormatParam(const std::optional<std::string>& inherited) {
  Param format = Word("format", {"idx", "npy", "csv", "jsonl", "parquet", "image_folder", "text",
                                 "tokens", "chat"});
  format.default_value = inherited;
  format.required = !inherited;
  return format;
}

Keys SourceKeys(const std::string& format, const std::optional<std::string>& inherited) {
  Keys keys = {SettingsOfFormat(format, !inherited)};
  keys.settings.insert(keys.settings.begin(), {FormatParam(inherited), "The kind of files."});
  // `split` is listed only for suggestions. A map that sets it is read with SplitKeys.
  if (inherited) {
    keys.settings.push_back({Optional("split", kFloat, kFraction), "In place of files."});
  }
  keys.settings.push_back(MaxSamples());
  return keys;
}

Keys SplitKeys() {
  return {{{Required("split", kFloat, kFraction), "The fraction of data.train to hold out."},
           MaxSamples()}};
}

Keys NormalizeKeys() {
  return {{{{"mean", kFloats, 0.0}, "Is subtracted. A list has one for each channel or column."},
           {{"std", kFloats, 1.0, {.min = 1e-30}}, "Then divides."}}};
}

Keys AugmentKeys() {
  return {{{Flag("flip", false), "Mirrors half of the images, left to right."},
           {{"crop_padding", kInt, 0, kSizeOrZero}, "Shifts them by up to so many pixels."},
           {Optional("random_resized_crop", kBool),
            "Takes a random part of each, at the full size. It is true, or a map of settings."}}};
}

Keys ResizedCropKeys() {
  const auto& [scale, ratio] = ResizedCrop();
  return {{{{"scale", kFloats, Floats{scale[0], scale[1]}, {0, 1, /*excludes_min=*/true}},
            "The least and the greatest share of the image's area."},
           {{"ratio", kFloats, Floats{ratio[0], ratio[1]}, {1e-3, 1e3}},
            "The least and the greatest width over height."}}};
}

Keys WithOptionalTargets(Keys keys) {
  for (auto& [param, meaning] : keys.settings)
    param.required &= param.name != "targets" && param.name != "target";
  return keys;
}

}  // namespace lockstep
