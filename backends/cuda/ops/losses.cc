#include "backends/cuda/kernels/losses.h"

#include <numeric>

#include "backends/cuda/kernels/cross_entropy.h"
#include "backends/cuda/ops/kernel.h"
#include "core/device/region.h"
#include "ops/chunked_head.h"

namespace lockstep::cuda {
namespace {

// `score(run, gradient, parts)` launches the teams that write `count` parts.
template <typename Score>
KernelOrError LossKernel(const KernelSetup& setup, int64_t count, const Score& score) {
  const auto samples = static_cast<double>(setup.inputs[0].shape[0]);
  const bool has_gradient = setup.attrs.GetBool("gradient");
  Scratch scratch;
  const auto parts = scratch.Add<LossTotals>(count);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    score(run, has_gradient ? run.floats_out(0) : FloatPtr(), run.at(parts));
    run.Teams(1, count,
              SumTotals{run.at(parts), count, samples, run.out<LossTotals>(has_gradient ? 1 : 0)});
  });
}

// The logits' address is set at each run.
LogitRows LogitRowsOf(const KernelSetup& setup) {
  const int64_t pitch = setup.inputs[0].shape.back();
  const int64_t classes =
      setup.attrs.Has(kUnpaddedClasses) ? setup.attrs.GetInt(kUnpaddedClasses) : pitch;
  return {{}, static_cast<int>(classes), pitch};
}

Floats WeightsOf(const KernelSetup& setup, std::string_view name) {
  return setup.attrs.Has(name) ? setup.attrs.GetFloats(name) : Floats();
}

// The buffer's address is null if there are no weights.
absl::StatusOr<Buffer> UploadWeights(Device& device, const Floats& weights) {
  if (weights.empty()) return Buffer();
  const std::vector<float> narrow(weights.begin(), weights.end());
  LS_TRY_ASSIGN(const auto stream, device.NewStream("kernel setup"));
  LS_TRY_ASSIGN(Region uploaded, Region::OnDevice(device, std::span(narrow).size_bytes()));
  LS_TRY(Upload(*stream, uploaded, narrow.data()));
  return uploaded.buffer();
}

KernelOrError PrepareCrossEntropy(const KernelSetup& setup) {
  const int64_t rows = setup.inputs[1].elements();
  const LogitRows logits = LogitRowsOf(setup);
  const int64_t ignored = setup.attrs.GetInt("ignore_index");
  const auto smoothing = static_cast<float>(setup.attrs.GetFloat("label_smoothing"));
  const Floats given = WeightsOf(setup, "weight");
  const auto mean = static_cast<float>(std::reduce(given.begin(), given.end()) / logits.classes);
  LS_TRY_ASSIGN(const Buffer weights, UploadWeights(setup.device, given));
  return LossKernel(setup, rows, [=](KernelRun& run, FloatPtr gradient, LossTotals* parts) {
    run.PackTeams(rows, logits.pitch,
                  CrossEntropyRows{logits.At(run.floats_in(0)), run.in<int32_t>(1), gradient, parts,
                                   ignored, smoothing, weights.as<float>(), mean});
  });
}

KernelOrError PreparePointwise(const KernelSetup& setup, PointwiseLoss::Kind kind) {
  const int64_t elements = setup.inputs[0].elements();
  const int64_t count = DivideRoundingUp(elements, PointwiseLoss::kPartElements);
  const auto delta =
      static_cast<float>(setup.attrs.Has("delta") ? setup.attrs.GetFloat("delta") : 0);
  const Floats given = WeightsOf(setup, "pos_weight");
  const int64_t weight_count = std::ssize(given);
  const int64_t weight_run = given.empty() ? 1 : setup.attrs.GetInt("pos_weight_run");
  LS_TRY_ASSIGN(const Buffer weights, UploadWeights(setup.device, given));
  return LossKernel(setup, count, [=](KernelRun& run, FloatPtr gradient, LossTotals* parts) {
    run.Teams(count, elements,
              PointwiseLoss{kind, run.in(0), run.in_if_any(1), gradient, parts, elements, delta,
                            weights.as<float>(), weight_count, weight_run});
  });
}

KernelOrError PrepareClassTallies(const KernelSetup& setup) {
  const int64_t rows = setup.inputs[1].elements();
  const LogitRows logits = LogitRowsOf(setup);
  const int64_t ignored = setup.attrs.GetInt("ignore_index");
  Scratch scratch;
  const auto choices = scratch.Add<int32_t>(rows);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    run.PackTeams(rows, logits.pitch, ChooseClasses{logits.At(run.floats_in(0)), run.at(choices)});
    run.Teams(logits.classes, rows,
              TallyClasses{run.at(choices), run.in<int32_t>(1), run.out<Tally>(0), rows,
                           logits.classes, ignored});
  });
}

KernelOrError PrepareColumnTallies(const KernelSetup& setup) {
  const int64_t samples = setup.inputs[0].shape[0];
  const int64_t columns = setup.inputs[0].shape[1];
  const int64_t positions = setup.inputs[0].shape[2];
  return MakeKernel(setup, Scratch(), [=](KernelRun& run) {
    run.Teams(columns, samples * positions,
              TallyColumns{run.in(0), run.in(1), run.out<Tally>(0), samples, columns, positions});
  });
}

}  // namespace

void RegisterLosses(Registry& registry) {
  using enum PointwiseLoss::Kind;
  AddKernel(registry, "cross_entropy", PrepareCrossEntropy);
  RegisterChunkedHead(registry, kDeviceKind, kGpuHeadChunks);
  for (const auto& [op, kind] : {std::pair{"mse", kSquaredError},
                                 {"l1", kAbsoluteError},
                                 {"huber", kHuber},
                                 {"bce_with_logits", kBinaryCrossEntropy},
                                 {"sum_losses", kGiven}}) {
    AddKernel(registry, op,
              [kind](const KernelSetup& setup) { return PreparePointwise(setup, kind); });
  }
  AddKernel(registry, "tally_classes", PrepareClassTallies);
  AddKernel(registry, "tally_columns", PrepareColumnTallies);
}

}  // namespace lockstep::cuda
