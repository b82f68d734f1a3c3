#include "core/data/open/augmentation.h"

#include <algorithm>

#include "core/data/array_crops.h"
#include "core/data/augment.h"

namespace lockstep {
namespace {

absl::Status CheckAllMovesWithImages(const Dataset& dataset) {
  const Shape& images = dataset.inputs->shape();
  const Shape& targets = dataset.targets->shape();
  if (targets.size() > 2 && !std::equal(images.end() - 2, images.end(), targets.end() - 2)) {
    return Invalid("the targets ", FormatShape(targets), " would no longer line up with images of ",
                   images[2], " by ", images[3], " pixels, as augment moves only targets whose ",
                   "last two axes are those; remove it");
  }
  if (targets.size() == 3 && dataset.target_units.size() > 1) {
    return Invalid("normalize_targets would scale each row of the targets ", FormatShape(targets),
                   " on its own, while augment moves the rows; save them as [N, 1, H, W]");
  }
  for (const Field& field : dataset.fields) {
    if (field.column->shape().size() <= 2) continue;
    return Invalid("augment moves only the first of the inputs, so '", field.name, "' ",
                   FormatShape(field.column->shape()), " may no longer line up with it; remove ",
                   "augment, or save both as the channels of one array");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status AddAugmentation(const DataSpec& spec, Dataset& dataset) {
  const Augmentation& augment = *spec.augment;
  if (!augment.flip && augment.crop_padding == 0 && !augment.random_resized_crop)
    return absl::OkStatus();
  const Shape& shape = dataset.inputs->shape();
  if (shape.size() != 4) {
    return Invalid("augment needs images of [N, C, H, W], but ", dataset.inputs->source(), " is ",
                   FormatShape(shape),
                   dataset.fields.empty() ? "; remove it" : "; remove it, or list them first");
  }
  LS_TRY(CheckAllMovesWithImages(dataset));
  if (augment.crop_padding >= std::min(shape[2], shape[3])) {
    return Invalid("a crop_padding of ", augment.crop_padding, " could leave nothing of ", shape[2],
                   " by ", shape[3], " pixels; lower it");
  }
  dataset.augmentation = augment;
  dataset.ignored_target = spec.ignored_target;
  if (!dataset.read_input_crop)
    dataset.read_input_crop = CropsOfArray(dataset.inputs, Role::kInputs);
  if (!dataset.read_target_crop && AugmentsTargets(dataset))
    dataset.read_target_crop = CropsOfArray(dataset.targets, Role::kTargets);
  return absl::OkStatus();
}

absl::Status CheckAugmentation(const Dataset& dataset, const ValueRule& inputs,
                               const ValueRule& targets) {
  if (inputs.dtype != DType::kF32)
    return Invalid("the model reads its inputs as ids, which cannot be augmented; remove it");
  if (dataset.augmentation->crop_padding == 0 || !AugmentsTargets(dataset) ||
      targets.exception == static_cast<double>(dataset.ignored_target)) {
    return absl::OkStatus();
  }
  return Invalid("crop_padding pads the targets of the pixels with ", dataset.ignored_target,
                 ", which this loss does not ignore; use random_resized_crop in its place");
}

}  // namespace lockstep
