#include "core/data/level_uploader.h"

#include <array>
#include <vector>

namespace lockstep {
namespace {

constexpr int kStagedPort = 0;
constexpr int kTablePort = 1;
constexpr int kTargetPort = 2;

}  // namespace

LevelUploader::LevelUploader(const Registry& registry, Device& device, Stream& stream,
                             Levels levels, const BatchLayout& layout)
    : registry_(registry),
      device_(device),
      stream_(stream),
      levels_(std::move(levels)),
      layout_(layout) {}

absl::StatusOr<std::unique_ptr<LevelUploader>> LevelUploader::Create(const Registry& registry,
                                                                     Device& device, Stream& stream,
                                                                     const Dataset& dataset,
                                                                     const BatchLayout& layout,
                                                                     int64_t max_count) {
  std::optional<Levels> levels = layout.LevelsOf(dataset);
  if (!levels || !registry.Find<KernelDef>(KernelName(kLookUpLevelsOp, device.info().kind)).ok())
    return nullptr;
  const std::vector<float> table(levels->values.begin(), levels->values.end());
  std::unique_ptr<LevelUploader> uploader(
      new LevelUploader(registry, device, stream, *std::move(levels), layout));
  LS_TRY_ASSIGN(uploader->table_, Region::OnDevice(device, table.size() * sizeof(float)));
  LS_TRY(lockstep::Upload(stream, uploader->table_, table.data()));
  LS_TRY_ASSIGN(uploader->staged_, Region::OnDevice(device, layout.AsLevels().Bytes(max_count)));
  return uploader;
}

LevelUploader::~LevelUploader() { stream_.Synchronize().IgnoreError(); }

absl::StatusOr<Program> LevelUploader::Compile(int64_t count) const {
  Graph graph(registry_);
  const BatchLayout staged = layout_.AsLevels();
  const auto copy = [&](size_t from, size_t to, size_t bytes) {
    const TensorSpec spec = {DType::kU8, {static_cast<int64_t>(bytes)}};
    graph.Store(graph.Input(spec, Location{kStagedPort, from}), {kTargetPort, to});
  };
  copy(0, 0, sizeof(DrawPosition));
  copy(staged.TargetsOffset(count), layout_.TargetsOffset(count),
       layout_.Bytes(count) - layout_.TargetsOffset(count));
  const int64_t groups = levels_.groups();
  const ValueId levels =
      graph.Input({DType::kU8, {count, groups, layout_.input_elements() / groups}},
                  Location{kStagedPort, BatchLayout::kInputsOffset});
  const ValueId table = graph.Input({DType::kF32, {groups, Levels::kCount}}, Location{kTablePort});
  LS_TRY_ASSIGN(const ValueId values, graph.Apply(kLookUpLevelsOp, {levels, table}));
  graph.Store(values, {kTargetPort, BatchLayout::kInputsOffset});
  return Program::Compile(graph, device_);
}

absl::Status LevelUploader::Upload(Region& target, Region& pinned, int64_t count) {
  if (!programs_.contains(count)) {
    LS_TRY_ASSIGN(Program program, Compile(count));
    if (program.workspace_bytes() > workspace_.size()) {
      LS_TRY(stream_.Synchronize());
      LS_TRY_ASSIGN(workspace_, device_.Allocate(program.workspace_bytes()));
    }
    programs_.emplace(count, std::move(program));
  }
  LS_TRY(Copy(stream_, staged_, pinned, layout_.AsLevels().Bytes(count)));
  return programs_.at(count).Run(stream_, workspace_, std::array{&staged_, &table_, &target});
}

}  // namespace lockstep
