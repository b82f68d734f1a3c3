// Times one pass of the loader over an image folder or an array, for loader_speed.py. It prints
// the CPU seconds for each image up to a batch of bytes, which is the host's part on a GPU, and
// then up to a batch of normalized floats on the CPU device.
//
//   loader FOLDER CROP_PCT CROP
//   loader INPUTS.npy TARGETS.npy CROP
//
// CROP is a padding, or `resized` for a random resized crop. Any but 0 also turns flips on.

#include <cstdio>
#include <ctime>
#include <string>
#include <vector>

#include "backends/cpu/cpu_backend.h"
#include "core/base/resources.h"
#include "core/data/batch_loader.h"
#include "core/data/open/job_data.h"
#include "ops/ops.h"

namespace lockstep {
namespace {

constexpr int64_t kSide = 224;
constexpr int64_t kBatchSize = 32;

DataSpec SpecFor(const std::string& path, const std::string& second, const std::string& crop) {
  DataSpec spec = {.normalize = Normalization{{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}},
                   .augment = Augmentation{.flip = crop != "0"}};
  if (crop == "resized") {
    spec.augment->random_resized_crop.emplace();
  } else {
    spec.augment->crop_padding = std::stoll(crop);
  }
  if (path.ends_with(".npy")) {
    spec.train = {.format = "npy", .inputs = path, .targets = second};
  } else {
    spec.train = {.format = "image_folder", .path = path};
    spec.train.image = {.size = {kSide, kSide}, .settings = {{"crop_pct", std::stod(second)}}};
  }
  return spec;
}

// Returns the CPU seconds of one epoch. The batches before it touch the memory for the first time.
absl::StatusOr<double> TimeEpoch(const Sampler& sampler,
                                 absl::FunctionRef<absl::Status(int64_t step)> load) {
  int64_t step = 1;
  while (step <= BatchLoader::kSlots) LS_TRY(load(step++));
  const std::clock_t start = std::clock();
  while (step <= BatchLoader::kSlots + sampler.steps_per_epoch()) LS_TRY(load(step++));
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

absl::StatusOr<double> TimeBytes(const BatchLoader::Source& source) {
  const std::optional<Levels> levels = source.layout.LevelsOf(source.dataset);
  if (!levels) return Invalid("the images must be uint8");
  std::vector<char> block(source.layout.AsLevels().Bytes(kBatchSize));
  return TimeEpoch(source.sampler, [&](int64_t step) {
    const GlobalBatch batch = source.sampler.BatchAt(step);
    return source.Read(step, batch, {0, batch.positions.size()}, block.data(), &*levels);
  });
}

absl::StatusOr<double> TimeFloats(const BatchLoader::Source& source) {
  Registry registry;
  RegisterOps(registry);
  RegisterCpuBackend(registry);
  LS_TRY_ASSIGN(const DeviceDef* cpu, registry.Find<DeviceDef>("cpu"));
  LS_TRY_ASSIGN(const std::unique_ptr<Device> device, cpu->open({}));
  LS_TRY_ASSIGN(const auto loader, BatchLoader::Start(registry, *device, source));
  return TimeEpoch(source.sampler, [&](int64_t /*step*/) { return loader->Next().status(); });
}

absl::Status TimeLoader(const DataSpec& spec) {
  SetShareOfCores(1);
  InputFiles files;
  LS_TRY_ASSIGN(const JobData data, JobData::Open(spec, /*seed=*/1, /*trains=*/true, files));
  if (!data.train) return Invalid("there is no training data");
  const Dataset& images = *data.train;
  const Sampler sampler({images.size(), kBatchSize, /*seed=*/1, /*shuffle=*/true});
  const BatchLayout layout({DType::kF32, SampleOf(images.inputs->shape())}, {DType::kI32, {}});
  const Range steps = {1, 1 + BatchLoader::kSlots + sampler.steps_per_epoch()};
  const BatchLoader::Source source = {
      images, layout, sampler, {.micro_batch_size = kBatchSize}, steps};
  LS_TRY_ASSIGN(const double to_bytes, TimeBytes(source));
  LS_TRY_ASSIGN(const double to_floats, TimeFloats(source));
  std::printf("%g %g\n", to_bytes / images.size(), to_floats / images.size());
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 4 ? lockstep::TimeLoader(lockstep::SpecFor(argv[1], argv[2], argv[3]))
                : lockstep::Invalid("usage: loader FOLDER CROP_PCT CROP");
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
