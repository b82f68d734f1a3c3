// The formats idx and npy: one array of inputs, and one of targets.

#include <cstring>

#include "core/base/text.h"
#include "core/data/formats/array_column.h"
#include "core/data/formats/array_formats.h"
#include "core/data/formats/array_pixels.h"
#include "core/data/formats/format.h"

namespace lockstep {
namespace {

Shape Squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

absl::Status WriteAsFloat64(std::string_view extended, ByteSink write) {
  for (size_t at = 0; at < extended.size(); at += sizeof(long double)) {
    long double value = 0;
    std::memcpy(&value, &extended[at], sizeof(value));
    const auto rounded = static_cast<double>(value);
    LS_TRY(write(BytesOf(std::span(&rounded, 1))));
  }
  return absl::OkStatus();
}

// Gives a prediction's inputs the shape of the training data, or refuses them. A model might accept
// another shape and give meaningless answers.
absl::Status FitToTraining(const Shape& trained_on, Shape& shape) {
  if (trained_on.empty()) return absl::OkStatus();
  if (Squeezed(SampleOf(shape)) == Squeezed(trained_on)) {
    shape = Batched(shape.front(), trained_on);
    return absl::OkStatus();
  }
  return Invalid("its shape is ", FormatShape(shape), ", but the model was trained on ",
                 FormatSampleShape(trained_on), "; save it in that shape, also if N is 1");
}

absl::StatusOr<std::shared_ptr<const Column>> OpenColumn(const FormatContext& context, Role role) {
  const DataSource& source = context.source;
  const std::string& path = role == Role::kInputs ? source.inputs : source.targets;
  LS_TRY_ASSIGN(const InputFile file, At(source.origin, context.files.Open(path)));
  LS_TRY_ASSIGN(const std::string head, file.ReadHead(kArrayHeadBytes));
  // No setting names the format of a prediction's inputs, so a run on idx also takes a NumPy file.
  const bool is_idx =
      source.format == "idx" && (source.has_targets || !head.starts_with(kNpyMagic));
  LS_TRY_ASSIGN(StoredArray array, At(path, (is_idx ? ParseIdx : ParseNpy)(head, file.size())));
  Shape& shape = array.view.spec.shape;
  if (shape.empty() || NumElements(shape) == 0) {
    return Invalid(path, ": its shape ", FormatShape(shape),
                   " holds no samples, or empty ones; the first axis must count them");
  }
  ImageRecord& images = context.record.images;
  const Attrs settings = images.SettingsFor(source);
  const bool is_channels_last = settings.Has("channels_last") && settings.GetBool("channels_last");
  const bool is_viewed = role == Role::kInputs && (is_channels_last || images.scales_arrays);
  // Grey images get their channel, and lone numbers become one column.
  if (role == Role::kInputs &&
      (shape.size() == 1 || ((source.format == "idx" || is_viewed) && shape.size() == 3))) {
    shape.insert(is_channels_last ? shape.end() : shape.begin() + 1, 1);
  }
  if (is_viewed && shape.size() != 4) {
    return Invalid(path, ": its shape is ", FormatShape(shape), "; save the images as ",
                   is_channels_last ? "[N, H, W, C]" : "[N, C, H, W]");
  }
  const Shape& trained_on = source.has_targets ? Shape() : context.record.input_shape;
  if (!is_viewed) LS_TRY(At(path, FitToTraining(trained_on, shape)));
  const DType dtype = array.view.spec.dtype;
  if (role == Role::kInputs && &source == &context.spec.train) {
    images.white = dtype == DType::kU8 && !images.scales_arrays ? 255 : 1;
  }
  FileElements stored = {file, static_cast<size_t>(array.view.data - head.data()), dtype,
                         array.view.big_endian};
  if (array.is_extended) {
    LS_TRY_ASSIGN(auto rounded, context.files.Derive("float64 " + path, [&](ByteSink write) {
      LS_TRY(file.Read(stored.offset, file.size() - stored.offset,
                       [&](std::string_view part) { return WriteAsFloat64(part, write); }));
      return file.CheckUnchanged();
    }));
    stored = {InputFile(std::move(rounded)), 0, dtype};
  }
  LS_TRY_ASSIGN(std::shared_ptr<const Column> column,
                OpenArrayColumn(path, shape, std::move(stored), array.column_major, context.files));
  if (!is_viewed) return column;
  LS_TRY(At(source.origin, CheckChannelAxis(*column, settings)));
  column = ViewAsPixels(std::move(column), dtype, is_channels_last, context.record);
  Shape visible = column->shape();
  LS_TRY(At(path, FitToTraining(trained_on, visible)));
  return column;
}

}  // namespace

absl::StatusOr<Dataset> OpenArrays(const FormatContext& context) {
  const DataSource& source = context.source;
  Dataset dataset;
  LS_TRY_ASSIGN(dataset.inputs, OpenColumn(context, Role::kInputs));
  if (!source.has_targets) return dataset;
  LS_TRY_ASSIGN(dataset.targets, OpenColumn(context, Role::kTargets));
  if (const int64_t targets = dataset.targets->shape().front(); targets != dataset.size()) {
    return At(source.origin,
              Invalid(source.inputs, " has ", Plural(dataset.size(), "sample"), " but ",
                      source.targets, " has ", FormatCount(targets), "; name a matching pair"));
  }
  return dataset;
}

}  // namespace lockstep
