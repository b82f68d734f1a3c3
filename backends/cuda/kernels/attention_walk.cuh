// What the passes of attention.h have in common: a block's walk over the tiles that it sees.
//
// A *tile* is a run of streamed positions of one head. While the warps work on one tile, the next
// is copied into a second buffer. A head that is wider than the tiling is cut into *slices*. A
// block then computes one slice of the results, but takes its dot products over all slices in turn.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_WALK_CUH_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_WALK_CUH_

#include <algorithm>
#include <array>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/team.cuh"
#include "backends/cuda/kernels/warp_products.cuh"
#include "core/base/arithmetic.h"

namespace lockstep::cuda {

inline constexpr int kWidestSlice = 128;

// The positions from `begin` up to `end`.
struct Span {
  int begin;
  int end;
};

struct TileSizes {
  int warps;
  int warp_rows;  // The positions that each warp owns.
  int tile_rows;
  int blocks;  // So many blocks are to fit in a multiprocessor's registers.
};

// Dropout's choices for a lane's part of a tile.
template <int kLaneRows>
struct KeptWeights {
  template <typename Matrix>
  __device__ void Apply(Matrix& matrix) const {
    matrix.ForEach([&](int row, int column, float& value) {
      value = (columns[row] & 1U << column) != 0 ? value * scale : 0;
    });
  }

  float scale;
  std::array<uint32_t, kLaneRows> columns{};  // A bit for each.
};

template <Pass kPass, typename Format, int kWidth, TileSizes kSizes, bool kHasBias>
class TileWalk {
  using Element = typename Format::Element;
  static constexpr int kWarpRows = kSizes.warp_rows;
  static constexpr int kTileRows = kSizes.tile_rows;
  static constexpr int kOwnOperands = kPass == Pass::kForward ? 1 : 2;
  static constexpr int kChunk = 16 / sizeof(Element);  // The elements of one asynchronous copy.
  // The first streamed operand has a query's note in the padding of its row.
  static constexpr int kPitch = kWidth + kChunk;
  static constexpr int kResultPitch = kWidth + 4;

 public:
  static constexpr bool kOwnsKeys = kPass == Pass::kKeyValueGradient;
  static constexpr bool kBiased = kHasBias;
  static constexpr int kThreads = kSizes.warps * kWarpSize;
  static constexpr int kBlocks = kSizes.blocks;
  static constexpr int kOwnRows = kSizes.warps * kWarpRows;
  static constexpr int kSharedBytes =
      std::max((kOwnOperands * kOwnRows + 4 * kTileRows) * kPitch * sizeof(Element),
               kOwnRows * kResultPitch * sizeof(float));

  // A row of these matrices is an own position. The columns are a tile's positions, or features.
  using Scores = WarpMatrix<kWarpRows, kTileRows>;
  using Result = WarpMatrix<kWarpRows, kWidth>;
  static constexpr int kLaneRows = Scores::kLaneRows;

  static dim3 Grid(const Attention& a) {
    const int64_t heads = a.samples * (kOwnsKeys ? a.kv_heads : a.heads);
    return dim3(heads * DivideRoundingUp(a.length, kOwnRows), DivideRoundingUp(a.head_dim, kWidth));
  }

  // Blocks start in the order of their indices. They take a few heads at a time, whose operands
  // then stay in the L2 cache, and begin with the positions that see most under a causal mask.
  __device__ explicit TileWalk(const PassArgs& args) : args_(args), a_(args.a) {
    constexpr unsigned kHeadsAtOnce = 8;
    const unsigned heads = kOwnsKeys ? a_.kv_heads : a_.heads;
    const unsigned parts = (length() + kOwnRows - 1) / kOwnRows;
    const unsigned earlier = blockIdx.x / (kHeadsAtOnce * parts) * kHeadsAtOnce;
    const unsigned now =
        std::min(+kHeadsAtOnce, static_cast<unsigned>(a_.samples) * heads - earlier);
    const unsigned index = blockIdx.x - earlier * parts;
    sample_ = (earlier + index % now) / heads;
    head_ = (earlier + index % now) % heads;
    first_ = (kOwnsKeys ? index / now : parts - 1 - index / now) * kOwnRows;
  }

  // Returns the position of a lane's row, which may lie past the end.
  __device__ int Position(int row) const { return WarpFirst() + MatrixRow(row); }
  // Returns the index of an own query's statistic or note.
  __device__ int64_t QueryIndex(int row) const {
    return a_.StatisticsAt(sample_, head_) + std::min(Position(row), length() - 1);
  }

  // Calls visit(products) for each tile of which this warp sees any part. products[i] has the dot
  // products of own operand i with streamed operand i. The first are the scores, which are minus
  // infinity where they are hidden. With a bias, they are as AddBias leaves them.
  template <typename Visit>
  __device__ __forceinline__ void ForEachTile(Visit visit) {
    const int group = static_cast<int>(a_.heads) / static_cast<int>(a_.kv_heads);
    const int first_head = kOwnsKeys ? head_ * group : head_ / group;
    const int end_head = first_head + (kOwnsKeys ? group : 1);
    const Span span = {SeenBy(first_).begin, SeenBy(first_ + kOwnRows - 1).end};
    const Span top = SeenBy(WarpFirst());
    const Span bottom = SeenBy(WarpFirst() + kWarpRows - 1);
    const int warp_end = WarpFirst() < length() ? bottom.end : 0;

    Step next = {first_head, span.begin, SliceAfter(OwnSlice())};
    if (!IsSliced()) CopyOwn(0);
    CopyTile(next, span.end);
    while (next.head < end_head) {
      tile_first_ = next.first;
      const int query_head = kOwnsKeys ? next.head : head_;
      if (a_.drops && tile_first_ == span.begin)
        mask_key_ = a_.MaskKey(*args_.position, sample_, query_head);
      const bool sees = tile_first_ < warp_end && tile_first_ + kTileRows > top.begin;
      std::array<Scores, kOwnOperands> products;
      // The block's own slice comes last, so that it is in the buffer for `visit`.
      for (bool is_last = false; !is_last;) {
        is_last = !IsSliced() || next.slice == OwnSlice();
        if (IsSliced()) {
          __syncthreads();
          CopyOwn(next.slice);
        }
        ptx::FinishCopies();
        __syncthreads();
        buffer_ ^= 1;
        next.slice = SliceAfter(next.slice);
        if (is_last) next.first += kTileRows;
        if (next.first >= span.end) next = {next.head + 1, span.begin, next.slice};
        if (next.head < end_head) CopyTile(next, span.end);
        if (!sees) continue;
        MultiplyOperands(products);
        if (!is_last) continue;
        if constexpr (kBiased) AddBias(query_head, products[0]);
        if (tile_first_ < bottom.begin || tile_first_ + kTileRows > top.end) Hide(products[0]);
        visit(products);
        break;
      }
    }
  }

  // The next three are for use during a visit.

  // Adds `weights` times the tile of a streamed operand to `sums`.
  __device__ __forceinline__ void AddWeighted(const Scores& weights, int operand,
                                              Result& sums) const {
    AddProduct<Format, kPitch>(weights, Tile(buffer_, operand), sums);
  }

  __device__ QueryNote StreamedNote(int column) const {
    return *reinterpret_cast<const QueryNote*>(Tile(buffer_, 0) + MatrixColumn(column) * kPitch +
                                               kWidth);
  }

  __device__ __forceinline__ KeptWeights<kLaneRows> DrawDropout() const {
    KeptWeights<kLaneRows> kept = {a_.keep_scale};
#pragma unroll 2  // Unrolled in full, this would be half of the kernel's code.
    for (int column = 0; column < Scores::kLaneColumns; ++column) {
      const int other = tile_first_ + MatrixColumn(column);
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const uint32_t index =
            kOwnsKeys ? a_.MaskIndex(other, Position(row)) : a_.MaskIndex(Position(row), other);
        if (RandomWord(mask_key_, index) >> 1 >= a_.drop_threshold)
          kept.columns[row] |= 1U << column;
      }
    }
    return kept;
  }

  // Writes the block's part of a result, with each row times factor(row). It goes through shared
  // memory, from where the lanes can write whole packs.
  template <typename Factor>
  __device__ __forceinline__ void Write(Result& sums, Factor factor,
                                        const HeadRows<FloatPtr>& result) const {
    float* const rows =
        reinterpret_cast<float*>(DynamicSharedMemory()) + warp_ * kWarpRows * kResultPitch;
    __syncthreads();
    if (WarpFirst() >= length()) return;
    sums.ForEach([&](int row, int column, float sum) {
      rows[MatrixRow(row) * kResultPitch + MatrixColumn(column)] = sum * factor(row);
    });
    __syncwarp();
    IsAligned() ? WritePacks<kWidest>(rows, result) : WritePacks<1>(rows, result);
  }

  __device__ static int OwnSlice() { return kWidth == kWidestSlice ? blockIdx.y : 0; }

 private:
  // One slice of a tile.
  struct Step {
    int head;
    int first;
    int slice;
  };

  __device__ static bool IsSliced() { return kWidth == kWidestSlice && gridDim.y > 1; }
  __device__ static int SliceAfter(int slice) {
    return IsSliced() && slice + 1U < gridDim.y ? slice + 1 : 0;
  }
  __device__ int length() const { return static_cast<int>(a_.length); }
  __device__ int WarpFirst() const { return first_ + warp_ * kWarpRows; }
  __device__ bool IsAligned() const { return PackWidth(a_.head_dim) == kWidest; }
  // Returns the number of features from the start of a slice to the end of the head.
  __device__ int Features(int slice) const {
    return static_cast<int>(a_.head_dim) - slice * kWidth;
  }
  __device__ int64_t Offset(int stride, int head, int position, int slice) const {
    const int in_row = head * static_cast<int>(a_.head_dim) + slice * kWidth;
    return int64_t{sample_ * length() + position} * stride + in_row;
  }

  // Shared memory has the own operands, and then two buffers with two streamed operands each.
  __device__ static Element* Own(int operand) {
    return reinterpret_cast<Element*>(DynamicSharedMemory()) + operand * kOwnRows * kPitch;
  }
  __device__ static Element* Tile(int buffer, int operand) {
    return Own(kOwnOperands) + (2 * buffer + operand) * kTileRows * kPitch;
  }

  // Returns the streamed positions that an own one sees. Neither end falls as `position` rises.
  __device__ Span SeenBy(int position) const {
    position = std::min(position, length() - 1);
    const int at = sample_ * length() + position;
    const int first = a_.segmented ? args_.segment_firsts[at] : 0;
    const int last = a_.segmented ? args_.segment_lasts[at] : length() - 1;
    const int behind = kOwnsKeys ? a_.ahead() : a_.behind();
    const int ahead = kOwnsKeys ? a_.behind() : a_.ahead();
    return {std::max(first, position - behind), std::min(last, position + ahead) + 1};
  }

  // Starts to copy kRows rows. Those from `end` on, and features past the head's last, become zero.
  template <int kRows>
  __device__ __forceinline__ void CopyRows(const HeadRows<ConstFloatPtr>& from, Step at, int end,
                                           Element* to) const {
    const Element* const source = static_cast<const Element*>(from.data.data()) +
                                  Offset(from.stride, at.head, at.first, at.slice);
    if (IsAligned()) {
      constexpr int kRowsAtOnce = kThreads * kChunk / kWidth;
      static_assert(kRows % kRowsAtOnce == 0);
      const int feature = threadIdx.x * kChunk % kWidth;
      const int rows = feature < Features(at.slice) ? end - at.first : 0;
#pragma unroll 4
      for (int i = 0; i < kRows; i += kRowsAtOnce) {
        const int row = i + threadIdx.x * kChunk / kWidth;
        ptx::StartCopy<16>(to + row * kPitch + feature, source + (row * from.stride + feature),
                           row < rows);
      }
      return;
    }
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < kRows * kWidth; i += kThreads) {
      const int row = i / kWidth;
      const int feature = i % kWidth;
      const bool exists = row < end - at.first && feature < Features(at.slice);
      to[row * kPitch + feature] = exists ? source[row * from.stride + feature] : Element{};
    }
  }

  __device__ __forceinline__ void CopyOwn(int slice) const {
#pragma unroll
    for (int i = 0; i < kOwnOperands; ++i)
      CopyRows<kOwnRows>(args_.own[i], {head_, first_, slice}, length(), Own(i));
  }

  // Fills the buffer that is not in use.
  __device__ __forceinline__ void CopyTile(Step at, int end) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      CopyRows<kTileRows>(args_.streamed[i], at, end, Tile(buffer_ ^ 1, i));
    static_assert(kTileRows <= kThreads);
    if (const int row = threadIdx.x; kOwnsKeys && row < kTileRows) {
      ptx::StartCopy<sizeof(QueryNote)>(
          Tile(buffer_ ^ 1, 0) + row * kPitch + kWidth,
          args_.notes + a_.StatisticsAt(sample_, at.head) + at.first + row, at.first + row < end);
    }
  }

  __device__ __forceinline__ void MultiplyOperands(
      std::array<Scores, kOwnOperands>& products) const {
#pragma unroll
    for (int i = 0; i < kOwnOperands; ++i) {
      AddDotProducts<Format, kWidth, kPitch>(Own(i) + warp_ * kWarpRows * kPitch, Tile(buffer_, i),
                                             products[i]);
    }
  }

  // Scales the scores and adds the bias. The gradient's passes also take away each query's peak.
  __device__ __forceinline__ void AddBias(int query_head, Scores& scores) const {
    const float* const bias = args_.bias + a_.BiasAt(sample_, query_head);
    const int stride = static_cast<int>(a_.bias_query_stride);
    scores.ForEach([&](int row, int column, float& score) {
      const int own = std::min(Position(row), length() - 1);
      const int other = std::min(tile_first_ + MatrixColumn(column), length() - 1);
      const int query = kOwnsKeys ? other : own;
      score = fmaf(score, a_.scale, bias[query * stride + (kOwnsKeys ? own : other)]);
      if constexpr (kPass != Pass::kForward)
        score -= args_.biased_statistics[a_.PeaksAt(sample_, query_head) + query];
    });
  }

  __device__ __forceinline__ void Hide(Scores& scores) const {
    std::array<Span, kLaneRows> seen;  // Counted from the lane's first column.
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const Span span = SeenBy(Position(row));
      const int origin = tile_first_ + MatrixColumn(0);
      seen[row] = {span.begin - origin, span.end - origin};
    }
    scores.ForEach([&](int row, int column, float& score) {
      const int at = MatrixColumn(column) - MatrixColumn(0);
      if (at < seen[row].begin || at >= seen[row].end) score = -INFINITY;
    });
  }

  template <int N>
  __device__ void WritePacks(const float* rows, const HeadRows<FloatPtr>& result) const {
    const FloatPtr target = result.data + Offset(result.stride, head_, WarpFirst(), OwnSlice());
    const unsigned count = std::min(+kWarpRows, length() - WarpFirst()) * kWidth;
#pragma unroll 1
    for (unsigned i = threadIdx.x % kWarpSize * N; i < count; i += kWarpSize * N) {
      const int row = i / kWidth;
      const int feature = i % kWidth;
      if (feature < Features(OwnSlice()))
        Store(target, row * result.stride + feature, PackAt<N>(rows, row * kResultPitch + feature));
    }
  }

  const PassArgs& args_;
  const Attention& a_;
  // The shuffle tells the compiler that a warp's lanes agree on it, and so branch together.
  const int warp_ = __shfl_sync(UINT32_MAX, threadIdx.x / kWarpSize, 0);
  int sample_;
  int head_;
  int first_;  // The block's first own position.
  int tile_first_ = 0;
  int buffer_ = 0;
  uint64_t mask_key_ = 0;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_ATTENTION_WALK_CUH_
