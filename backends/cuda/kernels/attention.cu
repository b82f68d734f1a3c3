// Attention's machine code: the passes in the tilings that we use, and the two small kernels that
// prepare for them.

#include "backends/cuda/kernels/attention_passes.cuh"
#include "backends/cuda/kernels/launch.cuh"

namespace lockstep::cuda {
namespace {

// A team takes a sample, and each of its threads a share of the positions.
struct FindSegments {
  __device__ void operator()(int64_t sample, Team team) const {
    __shared__ int first_starts[kBlockSize], last_starts[kBlockSize];
    const int32_t* const own_ids = ids + sample * length;
    const auto starts = [&](int at) { return at == 0 || own_ids[at] != own_ids[at - 1]; };
    const int each = (length + team.size() - 1) / team.size();
    const Span share = {team.rank() * each, std::min((team.rank() + 1) * each, length)};

    int first = length, last = 0;
#pragma unroll 1
    for (int at = share.begin; at < share.end; ++at) {
      if (starts(at)) first = std::min(first, last = at);
    }
    __syncthreads();  // The team may have had another sample before.
    first_starts[team.rank()] = first;
    last_starts[team.rank()] = last;
    __syncthreads();

    Span span = {0, length};
#pragma unroll 4
    for (int other = 0; other < team.size(); ++other) {
      if (other < team.rank()) span.begin = std::max(span.begin, last_starts[other]);
      if (other > team.rank()) span.end = std::min(span.end, first_starts[other]);
    }
#pragma unroll 1
    for (int up = share.begin, down = share.end - 1; up < share.end; ++up, --down) {
      if (starts(up)) span.begin = up;
      firsts[sample * length + up] = span.begin;
      lasts[sample * length + down] = span.end - 1;
      if (starts(down)) span.end = down;
    }
  }

  int length;
  const int32_t* ids;
  int32_t* firsts;
  int32_t* lasts;
};

// A thread takes one head at one position.
struct NoteQueries {
  template <int N>
  __device__ float Mean(int64_t first) const {
    Pack<N> sums{};
#pragma unroll 4
    for (int64_t at = first; at < first + a.head_dim; at += N)
      sums = sums + Load<N>(dy, at) * Load<N>(y, at);
    return SumLanes(sums);
  }

  __device__ void operator()(int64_t i) const {
    const int64_t position = i / a.heads;
    const int64_t at = a.StatisticsAt(position / a.length, i % a.heads) + position % a.length;
    const int64_t first = i * a.head_dim;
    notes[at] = {statistics[at] * kLog2E,
                 PackWidth(a.head_dim) == kWidest ? Mean<kWidest>(first) : Mean<1>(first)};
  }

  Attention a;
  ConstFloatPtr dy, y;
  const float* statistics;
  QueryNote* notes;
};

}  // namespace

// Each tiling fits in the registers, and in the 99 KiB of shared memory that sm_86, sm_89 and
// sm_120 have. Within that, more rows for a warp mean fewer reads of shared memory for each
// product.
cudaError_t LaunchPass(cudaStream_t stream, Pass pass, Precision precision, const PassArgs& args) {
  // clang-format off
  constexpr PassLaunches kLaunches = {
      LaunchOneOf<Fp32Format,  64, TileSizes{4, 32, 32, 2}, TileSizes{4, 16, 32, 3}, TileSizes{4, 16, 32, 2}>,
      LaunchOneOf<Fp32Format, 128, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 16, 2}, TileSizes{4, 16, 16, 2}>,
      LaunchOneOf<Tf32Format,  64, TileSizes{4, 32, 32, 2}, TileSizes{4, 16, 32, 3}, TileSizes{4, 16, 32, 3}>,
      LaunchOneOf<Tf32Format, 128, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 16, 2}, TileSizes{4, 16, 16, 2}>,
      LaunchOneOf<Bf16Format,  64, TileSizes{4, 32, 64, 2}, TileSizes{4, 32, 32, 2}, TileSizes{4, 16, 64, 2}>,
      LaunchOneOf<Bf16Format, 128, TileSizes{4, 32, 32, 2}, TileSizes{4, 16, 32, 2}, TileSizes{4, 16, 32, 2}>};
  // clang-format on
  if (args.a.biased) return LaunchBiasedPass(stream, pass, precision, args);
  return LaunchFrom<false>(kLaunches, stream, pass, precision, args);
}

cudaError_t LaunchFindSegments(cudaStream_t stream, const Attention& a, const int32_t* ids,
                               int32_t* firsts, int32_t* lasts) {
  return LaunchTeams(stream, a.samples, a.length,
                     FindSegments{static_cast<int>(a.length), ids, firsts, lasts});
}

cudaError_t LaunchNoteQueries(cudaStream_t stream, const Attention& a, ConstFloatPtr dy,
                              ConstFloatPtr y, const float* statistics, QueryNote* notes) {
  return LaunchEach(stream, a.samples * a.length * a.heads,
                    NoteQueries{a, dy, y, statistics, notes});
}

}  // namespace lockstep::cuda
