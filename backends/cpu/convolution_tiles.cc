// The bf16 convolution and its input's gradient, as products of patches and filters. A *band* of
// the filters is packed so that it stays in the level 2 cache. Each *strip* of pixels then has its
// patches gathered and multiplied, one *layer* of the depth at a time. The pixels of a strip meet
// the padding alike, so products with it are left out. The bits do not depend on the threads.

#include <numeric>

#include "backends/cpu/convolution.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/patch_packing.h"
#include "backends/cpu/tiling.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kBandElements = 160 << 10;
constexpr int64_t kDeepestPatchLayer = 1152;
constexpr int64_t kStripElements = 112 << 10;  // Of a strip's patches, or twice its sums.
constexpr int64_t kStripUnit = 96;             // AMX's tiles have 32 rows, and AVX-512's have 6.

// Some of the results along an axis, which are an ordinary convolution with some of the taps. The
// input's gradient has a phase for each remainder of the stride. The forward pass has only one.
struct AxisPhase {
  WindowAxis axis;
  std::vector<int64_t> taps;  // The filter's tap for each of the phase's.
  int64_t first = 0;          // Its results are those at `first` + i * `step`.
  int64_t step = 1;
};

std::vector<AxisPhase> PhasesOf(const WindowAxis& axis, Convolution::Pass pass) {
  if (pass == Convolution::Pass::kForward) {
    AxisPhase whole = {axis, std::vector<int64_t>(axis.kernel)};
    std::iota(whole.taps.begin(), whole.taps.end(), 0);
    return {whole};
  }
  std::vector<AxisPhase> phases;
  for (int64_t first = 0; first < axis.stride; ++first) {
    AxisPhase phase = {.first = first, .step = axis.stride};
    const auto start_of = [&](int64_t tap) { return first + axis.pad_begin - tap * axis.dilation; };
    for (int64_t tap = axis.kernel; tap-- > 0;) {
      if (start_of(tap) % axis.stride == 0) phase.taps.push_back(tap);
    }
    if (first >= axis.input && phase.taps.empty()) continue;
    phase.axis = {.input = axis.output,
                  .output = DivideRoundingUp(axis.input - first, axis.stride),
                  .kernel = std::ssize(phase.taps),
                  .stride = 1,
                  .dilation = axis.dilation / std::gcd(axis.stride, axis.dilation),
                  .pad_begin = phase.taps.empty() ? 0 : -start_of(phase.taps[0]) / axis.stride};
    phases.push_back(std::move(phase));
  }
  return phases;
}

struct PatchLayer {
  Range depth;  // Within the FilterMatrix.
  Moves moves;
};

// Divides a patch into layers. `start` is where it begins in the FilterMatrix.
std::vector<PatchLayer> LayersOf(Moves moves, int64_t channels, int64_t start) {
  if (moves.empty()) return {};
  const int64_t size = moves.back().to + moves.back().count;
  if (size % 2 == 1) moves.push_back({Move::kZeros, size, 1});
  // A TileProduct may read a right operand up to the next whole step of its depth.
  const bool skips_padding = channels % PackedLayout::kDepthStep == 0;
  std::vector<Range> runs;
  for (const Move& move : moves) {
    if (skips_padding && move.from == Move::kZeros) continue;
    if (runs.empty() || runs.back().end != move.to) runs.push_back({move.to, move.to});
    runs.back().end += move.count;
  }
  std::vector<PatchLayer> layers;
  for (const Range run : runs) {
    const Cuts cuts = Cuts::Of(run.size(), kDeepestPatchLayer, PackedLayout::kDepthStep);
    for (int64_t i = 0; i < cuts.count(); ++i) {
      const Range part = {run.begin + cuts.At(i).begin, run.begin + cuts.At(i).end};
      layers.push_back({{start + part.begin, start + part.end}, MovesWithin(moves, part)});
    }
  }
  return layers;
}

class TiledConvolution {
 public:
  explicit TiledConvolution(const Convolution& c)
      : c_(c),
        filters_{c.out_channels, c.window.channels, c.pass != Convolution::Pass::kForward,
                 std::vector<int64_t>(c.taps())} {
    for (const AxisPhase& rows : PhasesOf(c.window.rows, c.pass)) {
      for (const AxisPhase& columns : PhasesOf(c.window.columns, c.pass)) AddPhase(rows, columns);
    }
    panels_ = Cuts::Of(filters_.columns(), PackedLayout::kWidestPanel, kWidestVector);
    panel_elements_ = filters_.depth * PadToVectors(panels_.size);
    bands_ = Cuts::Of(panels_.count(), std::min<int64_t>(kBandElements / panel_elements_, 8), 1);
    sums_stride_ = std::min(bands_.size * panels_.size, filters_.columns());
    CutStrips();
  }

  absl::Status Prepare(int64_t threads) {
    team_ = std::min(threads, bands_.count() * std::ssize(strips_));
    std::set<TileShape> shapes;
    for (const Strip& strip : strips_) {
      for (const PatchLayer& layer : boxes_[strip.box].layers) {
        for (const int64_t panel : {int64_t{0}, panels_.count() - 1})
          shapes.insert(ShapeOf(strip, layer, panel));
      }
    }
    LS_TRY_ASSIGN(products_, TileProducts::Create(shapes, team_));
    work_ = {std::max(products_.scratch_floats(), filters_.scratch_floats()), scratch_floats_};
    return absl::OkStatus();
  }

  int64_t team() const { return team_; }
  int64_t scratch_floats() const { return scratch_floats_; }

  void Run(const KernelArgs& args, Teammate own) const {
    const int64_t strips = std::ssize(strips_);
    const Range tasks = EvenShare(bands_.count() * strips, own.team, own.index);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const Range band = bands_.At(task / strips);
      if (task == tasks.begin || task % strips == 0) {
        for (int64_t panel = band.begin; panel < band.end; ++panel) {
          PackFilters(filters_, args.floats_in(1), panels_.At(panel),
                      packed_.In(own.scratch) + (panel - band.begin) * panel_elements_,
                      work_.In(own.scratch));
        }
      }
      MultiplyStrip(args, strips_[task % strips], band, own);
      FinishStrip(args, strips_[task % strips], ColumnsOf(band), own.scratch);
    }
  }

 private:
  struct Box {
    PixelBox pixels;
    Places windows;
    Places results;
    std::vector<PatchLayer> layers;
  };
  struct Strip {
    size_t box;
    Range pixels;
  };

  void AddPhase(const AxisPhase& rows, const AxisPhase& columns) {
    const int64_t channels = filters_.summed();
    const int64_t start = filters_.depth;
    int64_t end = start;
    for (const int64_t y : rows.taps) {
      for (const int64_t x : columns.taps)
        filters_.tap_starts[y * c_.window.columns.kernel + x] = std::exchange(end, end + channels);
    }
    filters_.depth = PackedLayout{end, 1}.padded_depth();
    filters_.gaps.push_back({end, filters_.depth});

    const auto results_along = [&](const WindowAxis& axis) {
      return filters_.sums_outputs ? axis.input : axis.output;
    };
    const int64_t pixel = filters_.columns();
    const int64_t row = results_along(c_.window.columns) * pixel;
    const Places results = {rows.first * row + columns.first * pixel,
                            results_along(c_.window.rows) * row, rows.step * row,
                            columns.step * pixel};
    const Window window = {c_.window.images, channels, rows.axis, columns.axis};
    for (const AxisPart& y : PartsByPadding(rows.axis)) {
      for (const AxisPart& x : PartsByPadding(columns.axis)) {
        boxes_.push_back(
            {{window.images, y.outputs, x.outputs},
             WindowPlaces(window),
             results,
             LayersOf(MovesOfPatch(window, y.taps, x.taps, channels), channels, start)});
      }
    }
  }

  void CutStrips() {
    int64_t deepest = 0;
    for (const Box& box : boxes_) {
      for (const PatchLayer& layer : box.layers) deepest = std::max(deepest, layer.depth.size());
    }
    patch_stride_ = LeftStride(deepest);
    const int64_t fitting = kStripElements / std::max(deepest, 2 * PadToVectors(sums_stride_));
    int64_t tallest = 0;
    for (size_t box = 0; box < boxes_.size(); ++box) {
      const Cuts cuts = Cuts::Of(boxes_[box].pixels.size(), fitting, kStripUnit);
      for (int64_t i = 0; i < cuts.count(); ++i) strips_.push_back({box, cuts.At(i)});
      tallest = std::max(tallest, cuts.size);
    }
    packed_ = {bands_.size * panel_elements_, scratch_floats_};
    patches_ = {tallest * patch_stride_, scratch_floats_};
    sums_ = {tallest * sums_stride_, scratch_floats_};
    places_ = {tallest, scratch_floats_};
  }

  Range ColumnsOf(Range band) const {
    return {panels_.At(band.begin).begin, panels_.At(band.end - 1).end};
  }

  TileShape ShapeOf(const Strip& strip, const PatchLayer& layer, int64_t panel) const {
    const bool is_first = &layer == boxes_[strip.box].layers.data();
    return {.rows = strip.pixels.size(),
            .columns = panels_.At(panel).size(),
            .depth = layer.depth.size(),
            .a_stride = patch_stride_,
            .c_stride = sums_stride_,
            .adds = !is_first,
            .has_bias = c_.has_bias && is_first};
  }

  void MultiplyStrip(const KernelArgs& args, const Strip& strip, Range band, Teammate own) const {
    const Box& box = boxes_[strip.box];
    const Range columns = ColumnsOf(band);
    const float* const bias = c_.has_bias ? args.in(2) : nullptr;
    float* const sums = sums_.In(own.scratch);
    BFloat16* const patches = patches_.In(own.scratch);
    const std::span places(places_.In(own.scratch), strip.pixels.size());
    box.pixels.Locate(strip.pixels, box.windows, places.data());
    for (const PatchLayer& layer : box.layers) {
      GatherPatches(args.in<BFloat16>(0), places, layer.moves, patches, patch_stride_);
      for (int64_t panel = band.begin; panel < band.end; ++panel) {
        const TileShape shape = ShapeOf(strip, layer, panel);
        const int64_t first = panels_.At(panel).begin;
        const BFloat16* packed = packed_.In(own.scratch) + (panel - band.begin) * panel_elements_ +
                                 layer.depth.begin * shape.b_layout().panel_width();
        products_.For(own, shape)
            .Run(patches, packed, sums + first - columns.begin, work_.In(own.scratch),
                 {shape.has_bias ? bias + first : nullptr});
      }
    }
    if (!box.layers.empty()) return;
    for (float* row = sums; row < sums + strip.pixels.size() * sums_stride_; row += sums_stride_) {
      bias != nullptr ? std::copy_n(bias + columns.begin, columns.size(), row)
                      : std::fill_n(row, columns.size(), 0.0F);
    }
  }

  // Pixels that are neighbours in the result are finished together.
  void FinishStrip(const KernelArgs& args, const Strip& strip, Range columns,
                   float* scratch) const {
    const Box& box = boxes_[strip.box];
    const int64_t step = box.results.column_stride;
    float* sums = sums_.In(scratch);
    box.pixels.ForEachLine(strip.pixels, box.results, [&](int64_t place, int64_t count) {
      const int64_t together = step == columns.size() ? count : 1;
      for (int64_t i = 0; i < count; i += together, sums += together * sums_stride_)
        c_.epilogue.Apply(args, sums, place + i * step + columns.begin, together * columns.size());
    });
  }

  Convolution c_;
  FilterMatrix filters_;
  std::vector<Box> boxes_;
  std::vector<Strip> strips_;
  Cuts panels_{};
  Cuts bands_{};  // These are cuts of the panels.
  int64_t panel_elements_ = 0;
  int64_t patch_stride_ = 0;
  int64_t sums_stride_ = 0;
  int64_t team_ = 0;
  TileProducts products_;
  int64_t scratch_floats_ = 0;
  ScratchArray<BFloat16> packed_, patches_;
  ScratchArray<float> sums_, work_;
  ScratchArray<int64_t> places_;
};

}  // namespace

KernelOrError PrepareTiledConvolution(const KernelSetup& setup, const Convolution& c) {
  const auto tiled = std::make_shared<TiledConvolution>(c);
  LS_TRY(tiled->Prepare(TeamSize(setup, c.work())));
  return TeamKernel(setup, {tiled->team(), tiled->scratch_floats(),
                            [=](const KernelArgs& args, Teammate own) { tiled->Run(args, own); }});
}

}  // namespace lockstep::cpu
