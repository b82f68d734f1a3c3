#include "backends/cpu/attention_plan.h"

#include <set>
#include <utility>

namespace lockstep::cpu {
namespace {

// Returns the numbers of keys in the blocks of a head's bf16 products.
std::set<int64_t> BlockSizes(const Attention& a, const HeadMemory& memory) {
  std::set<int64_t> sizes;
  if (a.windowed() || a.segmented || a.biased) {
    for (int64_t keys = kKeyStep; keys <= std::min(kBlockKeys, memory.length); keys += kKeyStep)
      sizes.insert(keys);
    return sizes;
  }
  for (int64_t first = 0; first < a.length; first += kBf16Strip) {
    const int64_t keys = a.causal ? std::min(first + kBf16Strip, memory.length) : memory.length;
    sizes.insert({std::min(keys, kBlockKeys), (keys - 1) % kBlockKeys + 1});
  }
  return sizes;
}

}  // namespace

HeadMemory::HeadMemory(const Attention& a, bool for_gradient, bool rounds)
    : width(DivideRoundingUp(a.head_dim, kFloat32Strip) * kFloat32Strip),
      length(DivideRoundingUp(a.length, kKeyStep) * kKeyStep),
      transposed_stride(length + kKeyStep) {
  const int64_t strip = rounds ? kBf16Strip : kFloat32Strip;
  const int64_t block = std::min(kBlockKeys, length);
  const int64_t block_floats = block * (rounds ? kBf16ScoreStride : strip);
  const auto floats = [&](int64_t count) { return std::exchange(size, size + count); };
  const auto operands = [&](int64_t count) { return floats(rounds ? count / 2 : count); };
  scores = floats(block_floats);
  result = floats(width * strip);
  keys = operands(length * width);
  values = operands(length * width);
  for (int i = 0; i < (for_gradient ? 2 : 1); ++i) {
    rows[i] = operands(strip * width);
    columns[i] = operands(width * strip);
    if (!rounds || !for_gradient) continue;
    packed_rows[i] = operands(PackedLayout{strip, a.head_dim}.elements());
    blocks[i] = operands(block * strip);
  }
  if (for_gradient) {
    score_gradients = floats(block_floats);
    key_sums = floats(length * width);
    value_sums = floats(length * width);
  }
  if (rounds) {
    transposed = operands(width * transposed_stride);
    packed_block = operands(block * strip);
  }
  tile_scratch = size;
}

absl::StatusOr<AttentionPlan> AttentionPlan::Create(const Attention& a, bool for_gradient,
                                                    bool rounds, int64_t team) {
  AttentionPlan plan = {a, for_gradient, rounds, HeadMemory(a, for_gradient, rounds),
                        std::vector<ProductsBySize>(rounds ? team : 0)};
  HeadMemory& m = plan.memory;
  const auto prepare = [&](TileProduct& product, const TileShape& shape) -> absl::Status {
    LS_TRY_ASSIGN(product, TileProduct::Create(shape));
    m.size = std::max<int64_t>(m.size,
                               m.tile_scratch + AlignUp(product.scratch_bytes()) / sizeof(float));
    return absl::OkStatus();
  };
  for (ProductsBySize& products : plan.products) {
    for (const int64_t keys : BlockSizes(a, m)) {
      BlockProducts& own = products[keys / kKeyStep - 1];
      LS_TRY(prepare(own.over_features,
                     {keys, kBf16Strip, a.head_dim, m.width, HeadMemory::kBf16ScoreStride}));
      LS_TRY(prepare(own.over_keys, {a.head_dim, kBf16Strip, keys, m.transposed_stride, kBf16Strip,
                                     /*adds=*/true}));
      if (!for_gradient) continue;
      LS_TRY(prepare(own.over_queries,
                     {keys, a.head_dim, kBf16Strip, kBf16Strip, m.width, /*adds=*/true}));
    }
  }
  return plan;
}

}  // namespace lockstep::cpu
