// Images that go to a device as bytes arrive as the floats that the host would have sent.

#include "core/base/resources.h"
#include "core/data/batch_loader.h"
#include "core/data/level_uploader.h"
#include "tests/data/data_files.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

class Loader : public DataFiles {
 protected:
  static constexpr const char* kFolder = "train: {format: image_folder, path: in, size: [9, 20]}, ";
  static constexpr const char* kTransform =
      "normalize: {mean: [0.485, 0, 0.406], std: [0.229, 0.224, 0.225]}, "
      "augment: {flip: true, crop_padding: 3}";

  Loader() {
    registry_ = Builtins();
    const std::string name = KernelName(kLookUpLevelsOp, device_->info().kind);
    const KernelDef kernel = *Must(registry_.Find<KernelDef>(name));
    registry_.Replace(name, KernelDef{[this, kernel](const KernelSetup& setup) {
                        ++kernels_;
                        return kernel.prepare(setup);
                      }});
  }

  std::string RandomBytes(int64_t count) {
    std::string bytes(count, 0);
    for (char& byte : bytes) byte = static_cast<char>(random_());
    return bytes;
  }

  void WriteFolder() {
    for (int i = 0; i < 11; ++i) {
      const Pixels pixels = {20 + i, 30, 3, RandomBytes((20 + i) * 30 * 3)};
      WriteText(absl::StrCat("in/", i % 2, "/", i, ".jpg"), JpegFile(pixels));
    }
  }

  // Returns the keys of a source that has this array of uint8.
  std::string WriteBytes(const Shape& shape, const std::string& more_keys = "") {
    const auto npy = [&](const Shape& sizes) {
      return NpyFile(1,
                     absl::StrCat("{'descr': '|u1', 'fortran_order': False, 'shape': (",
                                  absl::StrJoin(sizes, ","), ",), }"),
                     RandomBytes(NumElements(sizes)));
    };
    WriteText("x.npy", npy(shape));
    WriteText("y.npy", npy({shape[0]}));
    return "train: {format: npy, inputs: x.npy, targets: y.npy, " + more_keys + "}, ";
  }

  // Compares two epochs of what the device gets with what the host reads as floats, bit for bit.
  // Returns whether the device looked up any levels.
  bool CheckBatches(const Dataset& data, const Registry& registry, int64_t micro_batch_size = 4) {
    kernels_ = 0;
    const Sampler sampler({data.size(), 2 * micro_batch_size - 1, /*seed=*/1, /*shuffle=*/true});
    const BatchLayout layout({DType::kF32, SampleOf(data.inputs->shape())}, {DType::kI32, {}});
    const Share share = {.micro_batch_size = micro_batch_size};
    const BatchLoader::Source source = {
        data, layout, sampler, share, {1, sampler.LastStepOf(2) + 1}};
    const auto stream = Must(device_->NewStream("test"));
    const auto loader = Must(BatchLoader::Start(registry, *device_, source));
    for (int64_t step = 1; step < source.steps.end; ++step) {
      const GlobalBatch batch = sampler.BatchAt(step);
      for (int64_t index = 0; index < share.CountMicroBatches(batch.positions.size()); ++index) {
        const Range samples = share.MicroBatch(batch.positions.size(), index);
        Region& loaded = *Must(loader->Next());
        std::string actual(loaded.size(), 0);
        std::string expected(loaded.size(), 0);
        Must(Download(*stream, actual.data(), loaded));
        Must(source.Read(step, batch, samples, expected.data()));
        const int64_t count = samples.size();
        for (const auto& [begin, end] : {std::pair{size_t{0}, sizeof(DrawPosition)},
                                         {layout.InputOffset(0), layout.InputOffset(count)},
                                         {layout.TargetsOffset(count), layout.Bytes(count)}}) {
          EXPECT_TRUE(actual.substr(begin, end - begin) == expected.substr(begin, end - begin))
              << "step " << step << ", from byte " << begin;
        }
      }
    }
    return kernels_ > 0;
  }

  bool CheckBatches(const std::string& keys, int64_t micro_batch_size = 4) {
    const JobData data = Must(Open(keys));
    return CheckBatches(data.train.value(), registry_, micro_batch_size);
  }

  std::mt19937_64 random_ = SeededRandom();
  std::unique_ptr<Device> device_ = OpenDeviceUnderTest();
  Registry registry_;
  std::atomic<int> kernels_ = 0;
};

TEST_F(Loader, AFolderGoesAsBytes) {
  WriteFolder();
  EXPECT_TRUE(CheckBatches(kFolder));
  EXPECT_TRUE(CheckBatches(absl::StrCat(kFolder, kTransform)));
  EXPECT_TRUE(CheckBatches(absl::StrCat(kFolder, "normalize: auto, eval: {split: 0.3}")));
}

TEST_F(Loader, ArraysOfUint8ImagesGoAsBytes) {
  EXPECT_TRUE(CheckBatches(WriteBytes({9, 3, 5, 37}) + kTransform));
  EXPECT_TRUE(CheckBatches(WriteBytes({9, 6, 8, 3}, "channels_last: true") + kTransform));
  EXPECT_TRUE(CheckBatches(WriteBytes({9, 2, 6, 6}, "max_samples: 5") + "normalize: auto"));
  EXPECT_FALSE(CheckBatches(WriteBytes({9, 30}) + "normalize: auto"));
  EXPECT_FALSE(CheckBatches(WriteBytes({9, 100, 1, 1}) + "normalize: auto"));
}

TEST_F(Loader, ResizedCropsAreTheSameAsBytesAndAsFloats) {
  const std::string crops =
      "normalize: {mean: [0.4, 0, 3], std: 0.3}, eval: {split: 0.2}, "
      "augment: {flip: true, crop_padding: 1, random_resized_crop: true}";
  WriteFolder();
  EXPECT_TRUE(CheckBatches(kFolder + crops));
  EXPECT_TRUE(CheckBatches(WriteBytes({9, 3, 5, 37}) + crops));
  EXPECT_TRUE(CheckBatches(WriteBytes({9, 6, 8, 3}, "channels_last: true") + crops));
  WriteText("in/1/z.png", ReadText(start_folder_ / "tests/data/pillow/deep/colour.png"));
  EXPECT_TRUE(CheckBatches(kFolder + crops, 1));
}

TEST_F(Loader, AGreyArrayStandsForEachColourOfAPretrainedModel) {
  DataSpec spec = Must(Spec(WriteBytes({9, 6, 7})));
  spec.image_statistics = {{0.5, 0.1, 0.3}, {0.27}};
  InputFiles files;
  const JobData data = Must(JobData::Open(spec, 0, /*trains=*/true, files));
  EXPECT_TRUE(CheckBatches(data.train.value(), registry_));
}

TEST_F(Loader, LargeMicroBatchesAreReadByManyThreads) {
  const int cores = ShareOfCores();
  SetShareOfCores(40);
  EXPECT_TRUE(CheckBatches(WriteBytes({2, 3, 600, 1200}) + kTransform, 2));
  WriteFolder();
  EXPECT_TRUE(CheckBatches(absl::StrCat(kFolder, kTransform), 11));
  SetShareOfCores(cores);
}

TEST_F(Loader, AnImageOf16BitsAmongOthersKeepsItsLevels) {
  WriteFolder();
  WriteText("in/1/z.png", ReadText(start_folder_ / "tests/data/pillow/deep/colour.png"));
  EXPECT_TRUE(CheckBatches(absl::StrCat(kFolder, kTransform), 1));
}

TEST_F(Loader, ADeviceThatLacksTheKernelGetsFloats) {
  WriteFolder();
  const JobData data = Must(Open(absl::StrCat(kFolder, kTransform)));
  EXPECT_FALSE(CheckBatches(data.train.value(), Registry()));
}

TEST_F(Loader, DamageBelowTheCropIsStillFoundAtTheStart) {
  WriteFolder();
  const std::string file = JpegFile({200, 20, 3, RandomBytes(200 * 20 * 3)});
  WriteText("in/1/tall.jpg", file.substr(0, file.size() * 9 / 10));
  EXPECT_TRUE(FailsWith(Must(Open(kFolder)).Check({}, Ids(2)), {"tall.jpg", "damaged"}));
}

}  // namespace
}  // namespace lockstep::test
