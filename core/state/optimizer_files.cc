#include "core/state/optimizer_files.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace lockstep {

std::vector<OptimizerTensor> ListOptimizerTensors(const Model& model, const StateLayout& layout) {
  std::vector<OptimizerTensor> tensors;
  const Strings& kinds = layout.optimizer_state();
  for (int kind = 0; kind < std::ssize(kinds); ++kind) {
    for (const int index : layout.trained()) {
      const Variable& variable = model.variables[index];
      tensors.push_back(
          {absl::StrCat(variable.name, ".", kinds[kind]), variable.spec,
           layout.ArrayOffset(layout.OptimizerArray(kind)) + layout.InArray(index).begin,
           /*is_weight=*/false});
    }
  }
  for (int index = 0; index < std::ssize(model.variables); ++index) {
    const Variable& variable = model.variables[index];
    if (layout.IsAveraged(index))
      tensors.push_back({variable.name + kUnaveraged, variable.spec, layout.Weight(index).offset,
                         /*is_weight=*/true});
  }
  return tensors;
}

TensorSources MirroredOptimizerTensors(const Model& model, const StateLayout& layout,
                                       const ArenaSource& arena) {
  TensorSources tensors;
  for (const OptimizerTensor& tensor : ListOptimizerTensors(model, layout)) {
    if (tensor.offset < layout.mirrored_bytes())
      tensors[tensor.name] = TensorAt(arena, tensor.offset, tensor.spec);
  }
  return tensors;
}

std::string ShardFileName(const ShardMap& map, int shard) {
  return absl::StrFormat("%s-%05d-of-%05d.safetensors", kOptimizerFilePrefix, shard + 1,
                         map.count());
}

TensorSources SlicesOfShard(const Model& model, const ShardMap& map, int shard,
                            const ArenaSource& arena) {
  TensorSources slices;
  for (const OptimizerTensor& tensor : ListOptimizerTensors(model, map.layout())) {
    if (tensor.offset < map.layout().mirrored_bytes()) continue;
    for (const ShardMap::Extent& part : map.Cut(tensor.offset, tensor.spec.bytes())) {
      if (part.shard != shard) continue;
      const size_t first = (part.in_arena - tensor.offset) / sizeof(float);
      const auto count = static_cast<int64_t>(part.bytes / sizeof(float));
      slices[absl::StrCat(tensor.name, "[", first, ":", first + count, "]")] =
          TensorAt(arena, part.in_arena, {DType::kF32, {count}});
    }
  }
  return slices;
}

void StoredOptimizer::Add(const TensorSources& file) {
  for (const auto& [name, source] : file) {
    const size_t bracket = name.rfind('[');
    int64_t first = 0;
    if (name.ends_with(']') && bracket != std::string::npos &&
        absl::SimpleAtoi(name.substr(bracket + 1, name.rfind(':') - bracket - 1), &first)) {
      sliced_[name.substr(0, bracket)][first] = source;
    } else {
      whole_[name] = source;
    }
  }
}

std::optional<TensorSource> StoredOptimizer::Find(const std::string& name,
                                                  const TensorSpec& spec) const {
  if (const auto found = whole_.find(name); found != whole_.end() && found->second.spec == spec)
    return found->second;
  const auto found = sliced_.find(name);
  if (found == sliced_.end()) return std::nullopt;
  int64_t end = 0;
  for (const auto& [first, slice] : found->second) {
    if (first != end || slice.spec.dtype != spec.dtype) return std::nullopt;
    end += slice.spec.elements();
  }
  if (end != spec.elements()) return std::nullopt;
  return TensorSource{spec,
                      [slices = found->second](
                          Range elements, std::string& buffer) -> absl::StatusOr<std::string_view> {
                        buffer.clear();
                        std::string spare;
                        for (const auto& [first, slice] : slices) {
                          const Range part =
                              Range{first, first + slice.spec.elements()}.Within(elements);
                          if (part.size() == 0) continue;
                          LS_TRY_ASSIGN(const std::string_view bytes,
                                        slice.read({part.begin - first, part.end - first}, spare));
                          buffer += bytes;
                        }
                        return buffer;
                      }};
}

}  // namespace lockstep
