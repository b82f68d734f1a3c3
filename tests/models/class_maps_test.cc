// What `lockstep predict` writes for a model that classifies each position.

#include "absl/strings/str_split.h"
#include "tests/models/pretrained.h"

namespace lockstep::test {
namespace {

class ClassMaps : public Pretrained {};

TEST_F(ClassMaps, EachPixelGetsTheClassOfItsLargestLogit) {
  auto random = SeededRandom();
  const Array inputs = Array::Normal({6, 2, 4, 5}, random);
  WriteJob(inputs, Array::Below({6, 4, 5}, 3, random), R"(
model: {layers: [{type: conv2d, name: conv, out_channels: 3, kernel_size: 1, bias: false}]}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 4, steps: 2}
)");
  const Array weight = Train(1).at("conv.weight");
  Succeed("predict run --inputs x.npy --output maps.jsonl");
  Succeed("predict run --inputs x.npy --output maps.npy");
  const Strings rows = absl::StrSplit(ReadText("maps.jsonl"), '\n', absl::SkipEmpty());
  ASSERT_EQ(rows.size(), 6);
  Array expected = Array::Filled({6, 4, 5}, 0);
  for (int64_t i = 0; i < std::ssize(expected.values); ++i) {
    const auto [n, y, x] = std::array{i / 20, i / 5 % 4, i % 5};
    Floats logits(3);
    for (int64_t k = 0; k < 6; ++k) logits[k / 2] += weight.values[k] * inputs.at({n, k % 2, y, x});
    expected.values[i] = static_cast<double>(std::ranges::max_element(logits) - logits.begin());
    EXPECT_EQ(Json::parse(rows[n])["prediction"][y][x], expected.values[i]) << i;
  }
  const std::string array = ReadText("maps.npy");
  EXPECT_THAT(array, HasSubstr("'<i4', 'fortran_order': False, 'shape': (6, 4, 5)"));
  EXPECT_EQ(array.substr(128), expected.ToBytes(DType::kI32));
  Succeed("eval run -n 1 --set data.eval.targets=maps.npy");
  EXPECT_THAT(Succeed("predict run --inputs x.npy"), testing::StartsWith("id,prediction\n0,\"[["));
}

TEST_F(ClassMaps, OneChannelGivesEachPixelAYesOrNo) {
  auto random = SeededRandom();
  Array expected = Array::Normal({6, 1, 4, 5}, random);
  WriteJob(expected, Array::Below({6, 4, 5}, 2, random), R"(
model: {layers: [{type: conv2d, name: conv, out_channels: 1, kernel_size: 1, bias: false}]}
loss: {type: bce_with_logits}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 4, steps: 2}
)");
  const double weight = Train(1).at("conv.weight").values.front();
  for (double& value : expected.values) value = weight * value > 0 ? 1 : 0;
  Succeed("predict run --inputs x.npy --output maps.npy");
  EXPECT_THAT(ReadText("maps.npy"), HasSubstr("'shape': (6, 4, 5)"));
  EXPECT_EQ(ReadText("maps.npy").substr(128), expected.ToBytes(DType::kI32));
}

}  // namespace
}  // namespace lockstep::test
