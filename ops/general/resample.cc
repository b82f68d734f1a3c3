// Products with a constant sparse matrix, whose members are the attributes.
//
//   resample       [outer, columns, inner] -> [outer, rows, inner]
//   resample_grad  the reverse, by the transposed matrix; `size` is the number of columns

#include <numeric>

#include "ops/general/helpers.h"

namespace lockstep {
namespace general {
namespace {

absl::StatusOr<Specs> InferResample(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectFloats(in, 1));
  LS_TRY(ExpectRank(in, 0, 3));
  const Shape& shape = in[0].shape;
  const Ints& starts = attrs.GetInts("starts");
  const Ints& columns = attrs.GetInts("columns");
  if (starts.empty() || starts.front() != 0 || !std::ranges::is_sorted(starts) ||
      starts.back() != std::ssize(columns) || attrs.GetFloats("weights").size() != columns.size()) {
    return Invalid("a sparse matrix's rows must start in order, and cover its columns and weights");
  }
  for (const int64_t column : columns) {
    if (column < 0 || column >= shape[1])
      return Invalid("a sparse matrix names element ", column, " of an axis of ", shape[1]);
  }
  return Specs{F32({shape[0], std::ssize(starts) - 1, shape[2]})};
}

// The gradient's matrix is transposed only when its kernel is prepared, because a table for each
// column may be too large to make for a model that is merely being checked.
absl::StatusOr<Specs> InferResampleGradient(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectFloats(in, 1));
  LS_TRY(ExpectRank(in, 0, 3));
  return Specs{F32({in[0].shape[0], attrs.GetInt("size"), in[0].shape[2]})};
}

absl::Status ResampleGradient(Backward& b) {
  return b.Derive(0, "resample_grad", {b.output_gradient()},
                  b.attrs().With("size", b.graph().spec(b.input(0)).shape[1]));
}

SparseMatrix Transposed(const SparseMatrix& matrix, int64_t columns) {
  SparseMatrix result = {Ints(columns + 1), Ints(matrix.columns.size()),
                         Floats(matrix.columns.size())};
  for (const int64_t column : matrix.columns) ++result.starts[column + 1];
  std::partial_sum(result.starts.begin(), result.starts.end(), result.starts.begin());
  Ints next = result.starts;
  for (int64_t row = 0; row + 1 < std::ssize(matrix.starts); ++row) {
    for (int64_t k = matrix.starts[row]; k < matrix.starts[row + 1]; ++k) {
      const int64_t at = next[matrix.columns[k]]++;
      result.columns[at] = row;
      result.weights[at] = matrix.weights[k];
    }
  }
  return result;
}

}  // namespace

PlanOrError PlanResample(const KernelSetup& setup, int64_t width) {
  const Shape& shape = setup.outputs[0].shape;
  SparseMatrix matrix = {setup.attrs.GetInts("starts"), setup.attrs.GetInts("columns"),
                         setup.attrs.GetFloats("weights")};
  if (setup.attrs.Has("size")) matrix = Transposed(matrix, shape[1]);
  std::vector<ResampleBody::Entry> list(matrix.columns.size());
  for (size_t k = 0; k < list.size(); ++k)
    list[k] = {matrix.columns[k] * shape[2], static_cast<float>(matrix.weights[k])};
  LS_TRY_ASSIGN(const Buffer starts,
                UploadTable(setup.device, std::as_bytes(std::span(matrix.starts))));
  LS_TRY_ASSIGN(const Buffer entries, UploadTable(setup.device, std::as_bytes(std::span(list))));

  Axes axes = AxesOf(shape, {{0, setup.inputs[0].shape}, {kOutput, shape}});
  axes[1].strides[0] = 0;
  axes[1].strides[ResampleBody::kRow] = 1;
  const auto body = [=](const KernelArgs& args) -> Body {
    return ResampleBody{args.floats_in(0), args.floats_out(0), starts.as<int64_t>(),
                        entries.as<ResampleBody::Entry>()};
  };
  return KernelPlan{{{Walk::InRuns(axes, width, ResampleBody::kRow), body,
                      1 + std::ssize(list) / std::ssize(matrix.starts)}}};
}

void RegisterResampleOps(Registry& registry) {
  registry.Add("resample", Following(OpDef{InferResample, ResampleGradient}));
  registry.Add("resample_grad", Following(OpDef{InferResampleGradient}));
}

}  // namespace general

absl::StatusOr<ValueId> Resample(Graph& graph, ValueId x, int64_t axis,
                                 const SparseMatrix& matrix) {
  Shape shape = graph.spec(x).shape;
  LS_TRY(general::CheckAxis(shape, axis));
  LS_TRY_ASSIGN(
      const ValueId y,
      graph.Apply(
          "resample", {graph.View(x, general::AroundAxis(shape, axis))},
          {{"starts", matrix.starts}, {"columns", matrix.columns}, {"weights", matrix.weights}}));
  shape[axis] = graph.spec(y).shape[1];
  LS_TRY(CheckShape(shape));
  return graph.View(y, std::move(shape));
}

}  // namespace lockstep
