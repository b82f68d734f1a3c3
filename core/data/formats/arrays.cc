// The formats idx and npy: one array of inputs or several named ones, and one of targets.

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "core/base/text.h"
#include "core/data/formats/array_column.h"
#include "core/data/formats/array_formats.h"
#include "core/data/formats/array_pixels.h"
#include "core/data/formats/format.h"

namespace lockstep {
namespace {

absl::Status WriteAsFloat64(std::string_view extended, ByteSink write) {
  for (size_t at = 0; at < extended.size(); at += sizeof(long double)) {
    long double value = 0;
    std::memcpy(&value, &extended[at], sizeof(value));
    const auto rounded = static_cast<double>(value);
    LS_TRY(write(BytesOf(std::span(&rounded, 1))));
  }
  return absl::OkStatus();
}

// Gives inputs the shape of the training data, or refuses them. A model might accept
// another shape and give meaningless answers.
absl::Status FitToTraining(const std::optional<Shape>& trained_on, Shape& shape) {
  if (!trained_on) return absl::OkStatus();
  if (Squeezed(SampleOf(shape)) == Squeezed(*trained_on)) {
    shape = Batched(shape.front(), *trained_on);
    return absl::OkStatus();
  }
  return Invalid("its shape is ", FormatShape(shape), ", but the model was trained on ",
                 FormatSampleShape(*trained_on), "; save it in that shape, also if N is 1");
}

// Opens a file as a field with no name. Only the first of the inputs is read as images may be.
absl::StatusOr<Field> OpenColumn(const FormatContext& context, const std::string& path,
                                 bool is_first_input, const std::optional<Shape>& trained_on) {
  const DataSource& source = context.source;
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
  const bool is_viewed = is_first_input && (is_channels_last || images.scales_arrays);
  // Grey images get their channel, and lone numbers with no name become one column.
  if (is_first_input && ((shape.size() == 1 && source.named_inputs.empty()) ||
                         ((source.format == "idx" || is_viewed) && shape.size() == 3))) {
    shape.insert(is_channels_last ? shape.end() : shape.begin() + 1, 1);
  }
  if (is_viewed && shape.size() != 4) {
    return Invalid(path, ": its shape is ", FormatShape(shape), "; save the images as ",
                   is_channels_last ? "[N, H, W, C]" : "[N, C, H, W]");
  }
  if (!is_viewed) LS_TRY(At(path, FitToTraining(trained_on, shape)));
  const DType dtype = array.view.spec.dtype;
  if (is_first_input && &source == &context.spec.train) {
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
  const DType read_as = IsFloating(dtype) ? DType::kF32 : DType::kI32;
  if (!is_first_input && is_channels_last && path != source.targets && shape.size() > 2) {
    return At(source.origin, Invalid("channels_last is for only the first of the inputs, but ",
                                     path, " may hold images too; save them all as [N, C, H, W]"));
  }
  if (!is_viewed) return Field{"", read_as, std::move(column)};
  LS_TRY(At(source.origin, CheckChannelAxis(*column, settings)));
  column = ViewAsPixels(std::move(column), dtype, is_channels_last, context.record);
  Shape visible = column->shape();
  LS_TRY(At(path, FitToTraining(trained_on, visible)));
  return Field{"", read_as, std::move(column)};
}

// Returns the source's inputs in the order of the training data's. An earlier run's first input
// stays the first, because its samples are known by that one.
absl::StatusOr<std::vector<NamedArray>> ListInputs(const FormatContext& context) {
  namespace fs = std::filesystem;
  const DataSource& source = context.source;
  std::vector<NamedArray> arrays = context.spec.train.named_inputs;
  std::ranges::stable_partition(
      arrays, [&](const NamedArray& array) { return array.name == context.record.input_name; });
  Strings names;
  names.reserve(arrays.size());
  for (const NamedArray& array : arrays) names.push_back(array.name);
  if (!source.has_targets && !source.inputs.empty() && !arrays.empty()) {
    std::error_code ignored;
    const bool is_folder = fs::is_directory(source.inputs, ignored);
    if (!is_folder && arrays.size() > 1) {
      return Invalid("the model has several inputs; name a folder that holds ",
                     absl::StrJoin(names, ".npy, "), ".npy");
    }
    for (auto& [name, path] : arrays)
      path = is_folder ? (fs::path(source.inputs) / (name + ".npy")).string() : source.inputs;
    return arrays;
  }
  if (!std::ranges::is_permutation(arrays, source.named_inputs, {}, &NamedArray::name,
                                   &NamedArray::name)) {
    return Invalid("'inputs' must be ",
                   arrays.empty() ? "one file" : "a map of " + absl::StrJoin(names, ", "),
                   ", as in data.train");
  }
  if (arrays.empty()) return std::vector<NamedArray>{{"", source.inputs}};
  for (auto& [name, path] : arrays)
    path = std::ranges::find(source.named_inputs, name, &NamedArray::name)->path;
  return arrays;
}

absl::Status CheckSameCount(const Dataset& dataset, const Column& other) {
  if (other.shape().front() == dataset.size()) return absl::OkStatus();
  return Invalid(dataset.inputs->source(), " has ", Plural(dataset.size(), "sample"), " but ",
                 other.source(), " has ", FormatCount(other.shape().front()),
                 "; name a matching pair");
}

// Data other than the training data takes the type and the shape that the field has there.
absl::StatusOr<Field> OpenField(const FormatContext& context, const NamedArray& array) {
  const std::vector<FieldRecord>& trained = context.record.fields;
  const auto known = std::ranges::find(trained, array.name, &FieldRecord::name);
  const bool follows = known != trained.end() && &context.source != &context.spec.train;
  LS_TRY_ASSIGN(Field field, OpenColumn(context, array.path, /*is_first_input=*/false,
                                        follows ? std::optional(known->spec.shape) : std::nullopt));
  return Field{array.name, follows ? known->spec.dtype : field.dtype, std::move(field.column)};
}

}  // namespace

absl::StatusOr<Dataset> OpenArrays(const FormatContext& context) {
  const DataSource& source = context.source;
  const DataRecord& record = context.record;
  LS_TRY_ASSIGN(const std::vector<NamedArray> inputs, At(source.origin, ListInputs(context)));
  const auto& [name, path] = inputs.front();
  const bool is_known = record.input_name == name && (!name.empty() || !record.input_shape.empty());
  const auto trained_on =
      !source.has_targets && is_known ? std::optional(record.input_shape) : std::nullopt;
  LS_TRY_ASSIGN(const Field first, OpenColumn(context, path, /*is_first_input=*/true, trained_on));
  Dataset dataset = {.inputs = first.column};
  dataset.input_name = name;
  for (const NamedArray& array : std::span(inputs).subspan(1)) {
    LS_TRY_ASSIGN(dataset.fields.emplace_back(), OpenField(context, array));
    LS_TRY(At(source.origin, CheckSameCount(dataset, *dataset.fields.back().column)));
  }
  if (!source.has_targets || source.targets.empty()) return dataset;
  LS_TRY_ASSIGN(const Field targets,
                OpenColumn(context, source.targets, /*is_first_input=*/false, std::nullopt));
  LS_TRY(At(source.origin, CheckSameCount(dataset, *targets.column)));
  dataset.targets = targets.column;
  return dataset;
}

}  // namespace lockstep
