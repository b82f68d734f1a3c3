// Matrix products of any size whose operands are rounded to bf16, made of TileProducts.

#ifndef LOCKSTEP_BACKENDS_CPU_GEMM_BF16_H_
#define LOCKSTEP_BACKENDS_CPU_GEMM_BF16_H_

#include <set>

#include "backends/cpu/elementwise.h"
#include "backends/cpu/tiling.h"

namespace lockstep::cpu {

// [rows, columns] = a [rows, depth] b [depth, columns]. The bits of the result do not depend on the
// number of threads.
class Bf16Gemm {
 public:
  struct Setup {
    int64_t rows;
    int64_t columns;
    int64_t depth;
    // Of these two, only the stride and the orientation are read.
    StoredMatrix a;
    StoredMatrix b;
    bool a_is_bf16 = true;
    bool has_bias = false;
    bool c_is_bf16 = false;
    // An elementwise op on the product and perhaps Operands::second, whose result is c.
    ElementwiseLoop then = {1, nullptr};
  };
  // c and `second` are contiguous, and may be the same memory.
  struct Operands {
    ConstFloatPtr a;
    ConstFloatPtr b;
    const float* bias = nullptr;
    ConstFloatPtr second;
    FloatPtr c;
  };

  // `threads` is the most that may work on it.
  static absl::StatusOr<Bf16Gemm> Create(const Setup& setup, int64_t threads);

  int64_t team() const { return team_; }
  int64_t scratch_floats() const {
    return products_at_ + products_.scratch_floats();
  }  // For each thread.

  // Each thread of the team calls this, and computes its part.
  void Run(const Operands& operands, Teammate own) const;

 private:
  explicit Bf16Gemm(const Setup& setup);
  TileShape ShapeOf(Range strip, Range band, Range layer) const;
  std::set<TileShape> ListShapes() const;
  // Meanwhile it prefetches the part of b for `next_band`, unless that is empty.
  void RunBlock(const Operands& operands, Range strips, Range band, Range next_band,
                Teammate own) const;
  void Finish(const float* sums, const Operands& operands, int64_t at, int64_t count) const;

  Setup setup_;
  bool packs_a_;
  bool adds_in_tile_ = false;  // Whether `then` is an addition that the TileProducts do.
  bool sums_in_c_ = false;     // Otherwise the sums go through scratch memory.
  Cuts layers_{};
  Cuts bands_{};
  Cuts strips_{};
  int64_t strips_in_group_ = 0;
  int64_t packed_a_stride_ = 0;
  int64_t sums_stride_ = 0;
  ScratchArray<BFloat16> packed_b_;
  ScratchArray<BFloat16> packed_a_;
  ScratchArray<float> sums_;
  int64_t products_at_ = 0;  // Where the TileProducts' part of the scratch memory starts.
  int64_t team_ = 1;
  TileProducts products_;
};

}  // namespace lockstep::cpu

#endif  // LOCKSTEP_BACKENDS_CPU_GEMM_BF16_H_
