// The ResNets of torchvision and timm, whose tensors have the same names. A bottleneck takes its
// stride in the 3x3 convolution.

#include <array>
#include <cmath>

#include "core/data/image_settings.h"
#include "ops/models/models.h"

namespace lockstep {
namespace {

constexpr int64_t kImageNetClasses = 1000;

struct Convolution {
  int64_t channels;
  int64_t kernel;
  int64_t stride;
};

void AddConvNorm(LayerList& list, const std::string& conv, const std::string& norm, Convolution c,
                 Strings inputs = {}) {
  list.Add(conv, "conv2d",
           {{"out_channels", c.channels},
            {"kernel_size", c.kernel},
            {"stride", c.stride},
            {"padding", c.kernel / 2},
            {"bias", false}},
           std::move(inputs));
  list.Add(norm, "batch_norm2d");
}

void AddResNetBlock(LayerList& list, const std::string& block,
                    const std::vector<Convolution>& branch, std::optional<Convolution> downsample) {
  std::string shortcut = list.last();
  for (size_t i = 1; i <= branch.size(); ++i) {
    AddConvNorm(list, absl::StrCat(block, ".conv", i), absl::StrCat(block, ".bn", i),
                branch[i - 1]);
    if (i < branch.size()) list.Add(absl::StrCat(block, ".relu", i), "relu");
  }
  const std::string residual = list.last();
  if (downsample) {
    AddConvNorm(list, block + ".downsample.0", block + ".downsample.1", *downsample, {shortcut});
    shortcut = list.last();
  }
  list.Add(block + ".sum", "add", {}, {residual, shortcut});
  list.Add(block + ".relu", "relu");
}

absl::StatusOr<std::vector<LayerSpec>> ListResNetLayers(const Attrs& config) {
  const int64_t depth = config.GetInt("depth");
  if (depth != 18 && depth != 34 && depth != 50) {
    return Invalid("depth is ", depth, "; choose 18, 34 or 50");
  }
  const auto blocks = depth == 18 ? std::array{2, 2, 2, 2} : std::array{3, 4, 6, 3};
  LayerList list;
  int64_t channels = config.GetInt("width");
  AddConvNorm(list, "conv1", "bn1", {channels, 7, 2});
  list.Add("relu", "relu");
  list.Add("maxpool", "max_pool2d", {{"kernel_size", 3}, {"stride", 2}, {"padding", 1}});
  for (size_t stage = 0; stage < blocks.size(); ++stage) {
    const int64_t width = config.GetInt("width") << stage;
    for (int i = 0; i < blocks[stage]; ++i) {
      const int64_t stride = stage > 0 && i == 0 ? 2 : 1;
      std::vector<Convolution> branch = {{width, 3, stride}, {width, 3, 1}};
      if (depth == 50) branch = {{width, 1, 1}, {width, 3, stride}, {4 * width, 1, 1}};
      std::optional<Convolution> downsample;
      if (stride > 1 || channels != branch.back().channels) {
        downsample = {branch.back().channels, 1, stride};
      }
      AddResNetBlock(list, absl::StrCat("layer", stage + 1, ".", i), branch, downsample);
      channels = branch.back().channels;
    }
  }
  list.Add("avgpool", "global_avg_pool2d");
  const bool has_count = config.Has(FamilyDef::kClasses);
  list.Add("fc", "linear",
           {{"out_features", has_count ? config.GetInt(FamilyDef::kClasses) : kImageNetClasses}});
  return std::move(list).Finish();
}

// He's normal initialization, by fan-out.
absl::Status FinishResNet(const Attrs& config, Model& model) {
  const std::string last_norm = config.GetInt("depth") == 50 ? ".bn3.weight" : ".bn2.weight";
  for (Variable& variable : model.variables) {
    const Shape& shape = variable.spec.shape;
    if (shape.size() == 4) {
      const auto fan_out = static_cast<double>(shape[0] * shape[2] * shape[3]);
      variable.initializer = {Initializer::Kind::kNormal, std::sqrt(2 / fan_out)};
    } else if (config.GetBool("zero_init_residual") && variable.name.ends_with(last_norm)) {
      variable.initializer = {};
    }
  }
  return absl::OkStatus();
}

}  // namespace

void RegisterResNet(Registry& registry) {
  using enum ParamType;
  Params params = {Required("depth", kInt, kSize),
                   {"width", kInt, 64, {1, 4096}},
                   Optional(std::string(FamilyDef::kClasses), kInt, kSize),
                   Optional("label_names", kStrings),
                   Flag("zero_init_residual", false),
                   Optional("image_size", kIntPair, {1, 16384}),
                   Optional("image_mean", kFloats),
                   Optional("image_std", kFloats, kPositive)};
  for (const char* name : kPublishedImageSettings) {
    params.emplace_back(ImageSetting(name)).name = absl::StrCat(kImagePrefix, name);
  }
  registry.Add("resnet",
               FamilyDef{.params = std::move(params),
                         .fixed = {{"global_pool", "avg"}},
                         .ignored = {"architectures", "do_pooling", "dtype", "initializer_range",
                                     "label2id", "label_descriptions", "lockstep_*", "num_features",
                                     "problem_type", "torch_dtype", "transformers_version"},
                         .layers = ListResNetLayers,
                         .finish = FinishResNet,
                         .head = "fc"});
}

}  // namespace lockstep
