#include "backends/cuda/ops/aligned_product.h"

#include <numeric>

namespace lockstep::cuda {
namespace {

// A product's three sizes, in the order M, N, K.
template <typename T>
using PerSize = std::array<T, 3>;

// Which of those are a matrix's rows and columns.
struct Axes {
  int rows;
  int columns;
};

int64_t ElementBytes(DType dtype) { return dtype == DType::kBF16 ? 2 : 4; }

bool IsAligned(int64_t elements, DType dtype) { return elements * ElementBytes(dtype) % 16 == 0; }

bool GainsFromAligning(const KernelSetup& setup, const PerSize<int64_t>& sizes, int64_t count) {
  const auto [m, n, k] = sizes;
  return (IsBf16(setup.inputs[0]) || DeviceOf(setup).options().precision == Precision::kTf32) &&
         std::ranges::min(sizes) >= 128 && count * m * n >= (int64_t{1} << 27) / k;
}

// A part that starts at a multiple of this is as aligned as a tensor is.
constexpr int64_t kAlignedElements = kTensorAlignment / sizeof(BFloat16);

// Cuts a size so that both parts start aligned. The end comes first, so that a
// sum into bf16 is rounded early only while it is small.
std::vector<Range> EndAndRest(int64_t size) {
  const int64_t cut = size / kAlignedElements * kAlignedElements;
  return {{cut, size}, {0, cut}};
}

}  // namespace

absl::StatusOr<AlignedProduct> AlignedProduct::Plan(const KernelSetup& setup,
                                                    CublasProduct::Extras wanted,
                                                    Scratch& scratch) {
  std::array specs = {setup.inputs[0], setup.inputs[1], setup.outputs[0]};
  const int64_t count = specs[0].shape.size() == 3 ? specs[0].shape[0] : 1;
  for (TensorSpec& spec : specs) spec.shape.erase(spec.shape.begin(), spec.shape.end() - 2);
  const std::array axes = {setup.attrs.GetBool("transpose_a") ? Axes{2, 0} : Axes{0, 2},
                           setup.attrs.GetBool("transpose_b") ? Axes{1, 2} : Axes{2, 1},
                           Axes{0, 1}};
  PerSize<int64_t> sizes = {INT64_MAX, INT64_MAX, INT64_MAX};
  for (size_t i = 0; i < specs.size(); ++i) {
    sizes[axes[i].rows] = std::min(sizes[axes[i].rows], specs[i].shape[0]);
    sizes[axes[i].columns] = std::min(sizes[axes[i].columns], specs[i].shape[1]);
  }

  AlignedProduct aligned;
  PerSize<std::vector<Range>> cuts;
  for (size_t axis = 0; axis < cuts.size(); ++axis) cuts[axis] = {{0, sizes[axis]}};
  for (size_t i = 0; i < specs.size(); ++i) {
    auto& [given, used, copy] = aligned.matrices_[i];
    used = given = {
        sizes[axes[i].rows], sizes[axes[i].columns], specs[i].shape[1], specs[i].dtype, count,
        specs[i].elements()};
    if (!GainsFromAligning(setup, sizes, count) || IsAligned(given.columns, given.dtype)) continue;
    cuts[axes[i].columns] = EndAndRest(given.columns);
    wanted = {};
    if (IsAligned(given.pitch, given.dtype)) continue;
    used.pitch = DivideRoundingUp(given.columns, kWidest) * kWidest;
    used.stride = used.rows * used.pitch;
    copy = scratch.Add<char>(count * used.stride * ElementBytes(used.dtype));
    aligned.fallback_ =
        absl::StrCat("a product copies its operands, because their width ", given.columns,
                     " is not a multiple of ", 16 / ElementBytes(used.dtype));
  }

  int64_t workspace_bytes = 0;
  const auto add_piece = [&](Range batch, const PerSize<Range>& ranges,
                             bool continues) -> absl::Status {
    Matrices parts{};
    std::array<int64_t, 3> offsets{};
    for (size_t i = 0; i < parts.size(); ++i) {
      const Matrix& whole = aligned.matrices_[i].used;
      const Range rows = ranges[axes[i].rows];
      const Range columns = ranges[axes[i].columns];
      parts[i] = {rows.size(), columns.size(), whole.pitch,
                  whole.dtype, batch.size(),   whole.stride};
      offsets[i] = (batch.begin * whole.stride + rows.begin * whole.pitch + columns.begin) *
                   ElementBytes(whole.dtype);
    }
    LS_TRY_ASSIGN(const CublasProduct product, CublasProduct::Plan(setup, parts, wanted));
    workspace_bytes = std::max(workspace_bytes, product.workspace_bytes());
    aligned.pieces_.push_back({product, offsets, continues});
    return absl::OkStatus();
  };
  constexpr int64_t kBatch = CublasProduct::kLargestBatch / kAlignedElements * kAlignedElements;
  for (int64_t first = 0; first < count; first += kBatch) {
    const Range batch = {first, std::min(first + kBatch, count)};
    for (const Range m : cuts[0]) {
      for (const Range n : cuts[1]) {
        for (const Range k : cuts[2]) LS_TRY(add_piece(batch, {m, n, k}, k != cuts[2].front()));
      }
    }
  }
  if (aligned.extras().bias != wanted.bias || aligned.extras().gelu != wanted.gelu)
    aligned.fallback_ =
        "a product leaves its bias or GELU to a second kernel, because cuBLASLt has no algorithm "
        "with it";
  aligned.workspace_ = scratch.Add<char>(workspace_bytes);
  return aligned;
}

FloatPtr AlignedProduct::Staged::Copy(const KernelRun& run) const {
  void* const start = run.at(*copy);
  return used.dtype == DType::kBF16 ? FloatPtr(static_cast<BFloat16*>(start))
                                    : FloatPtr(static_cast<float*>(start));
}

void AlignedProduct::Staged::CopyRows(KernelRun& run, const CopyColumns& body) const {
  run.Packs(given.count * given.rows * given.columns, std::gcd(given.columns, given.pitch), body);
}

void AlignedProduct::Run(KernelRun& run, const void* bias, ConstFloatPtr addend) const {
  const auto copy_in = [&](const Staged& m, ConstFloatPtr source, FloatPtr target) {
    m.CopyRows(run, {source, target, m.given.columns, m.given.pitch, m.used.pitch});
    return ConstFloatPtr(target);
  };
  const auto input = [&](size_t i) {
    const Staged& m = matrices_[i];
    return m.copy ? copy_in(m, run.floats_in(i), m.Copy(run)) : run.floats_in(i);
  };
  const auto* const a = static_cast<const char*>(input(0).data());
  const auto* const b = static_cast<const char*>(input(1).data());
  const Staged& c = matrices_[2];
  const FloatPtr out = c.copy ? c.Copy(run) : run.floats_out(0);
  if (addend && (c.copy || addend.is_bf16() != out.is_bf16())) addend = copy_in(c, addend, out);

  for (const auto& [product, offsets, continues] : pieces_) {
    const auto* const held = static_cast<const char*>(continues ? out.data() : addend.data());
    const CublasProduct::Operands at = {.a = a + offsets[0],
                                        .b = b + offsets[1],
                                        .bias = bias,
                                        .addend = held != nullptr ? held + offsets[2] : nullptr,
                                        .c = static_cast<char*>(out.data()) + offsets[2],
                                        .activation = run.outputs.back(),
                                        .workspace = run.at(workspace_)};
    run.Try([&] { return product.Run(at, Native(run.stream)); });
  }
  if (c.copy)
    c.CopyRows(run, {out, run.floats_out(0), c.given.columns, c.used.pitch, c.given.pitch});
}

}  // namespace lockstep::cuda
