// The program on images with masks, under every augmentation.

#include "absl/strings/str_replace.h"
#include "tests/data/data_files.h"
#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

class MasksJob : public ReproducibleJob {
 protected:
  // A pixel's class is whether it is bright, so only masks that line up can be learned.
  static void WriteImages(bool has_ignored_pixels) {
    auto random = SeededRandom();
    for (int i = 0; i < 16; ++i) {
      const int height = 30 + i;
      const uint64_t bright_squares = random();
      Pixels image = {height, 40, 1, ""};
      Pixels mask = image;
      for (int at = 0; at < height * 40; ++at) {
        const bool is_bright = (bright_squares >> (at / 40 / 10 * 4 + at % 40 / 10) & 1) != 0;
        image.bytes += static_cast<char>(is_bright ? 220 : 30);
        mask.bytes += static_cast<char>(has_ignored_pixels && at == 0 ? 255 : is_bright ? 1 : 0);
      }
      WriteText(absl::StrCat("images/", i, ".jpg"), JpegFile(image));
      WriteText(absl::StrCat("masks/", i, ".png"), PalettePngFile(mask, 256));
    }
  }

  MasksJob() {
    WriteText("job.yaml", R"(
data:
  train: {format: image_folder, path: images, masks: masks, size: 16, channels: 1}
  eval: {split: 0.25}
  normalize: auto
  augment: {random_resized_crop: true, crop_padding: 2, flip: true}
model:
  layers: [{type: conv2d, out_channels: 2, kernel_size: 1}, {type: permute, dims: [0, 2, 3, 1]}]
loss: {type: cross_entropy, ignore_index: 255}
optimizer: {type: sgd, lr: 1}
train: {batch_size: 5, micro_batch_size: 1, steps: 30, reproducible: true}
checks: {audit_every_steps: 3}
)");
  }
};

TEST_F(MasksJob, ItLearnsAndNeitherTheRanksNorAResumeChangeABit) {
  WriteImages(/*has_ignored_pixels=*/true);
  ResumeToEnd(3, "--set train.steps=7");
  ResumeToEnd(2, "");
  EXPECT_LT(Field("step", "loss").back(), 0.15);
  EXPECT_GT(Field("eval", "accuracy").back(), 0.95);
  const Arrays resumed = ParseArrays(ReadText("run/model.safetensors"));
  EXPECT_TRUE(Close(Train(1, "--overwrite"), resumed, 0));
}

TEST_F(MasksJob, OneChannelLearnsAYesOrNoForEachPixel) {
  WriteImages(/*has_ignored_pixels=*/false);
  WriteText("job.yaml",
            absl::StrReplaceAll(
                ReadText("job.yaml"),
                {{"2, kernel_size: 1}, {type: permute, dims: [0, 2, 3, 1]}", "1, kernel_size: 1}"},
                 {"cross_entropy, ignore_index: 255", "bce_with_logits"},
                 {"crop_padding: 2, ", ""},
                 {"reproducible: true", "reproducible: true, metrics: [f1, auc]"}}));
  Train(2, "");
  for (const char* metric : {"accuracy", "f1", "auc"})
    EXPECT_GT(Field("eval", metric).back(), 0.95) << metric;
}

TEST_F(MasksJob, NamesThatLeaveOutTheBackgroundAreRefused) {
  WriteImages(/*has_ignored_pixels=*/true);
  ExpectRefusal("check job.yaml --set data.train.classes=[bright]", {"background"});
}

}  // namespace
}  // namespace lockstep::test
