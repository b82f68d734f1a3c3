#ifndef LOCKSTEP_CORE_MODEL_MODEL_FAMILY_H_
#define LOCKSTEP_CORE_MODEL_MODEL_FAMILY_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/model/layer.h"

namespace lockstep {

// The registry's entry for a family of published models. Its tensors have the names and layouts
// that the family has in PyTorch.
struct FamilyDef {
  static constexpr std::string_view kKind = "model type";
  // A classifier's setting. If absent, it is the number of classes that the data names.
  static constexpr std::string_view kClasses = "num_classes";

  Params params;
  // Options of the published config that have only one value here, as YAML spells it.
  std::map<std::string, std::string> fixed;
  Strings ignored;  // Globs on the published config's keys that change nothing that we compute.

  // Each has its full name. Errors need not name the model.
  std::function<absl::StatusOr<std::vector<LayerSpec>>(const Attrs& config)> layers;
  std::map<std::string, LayerDef> own_layers;  // Types that only this family uses.
  // Gives the built model the family's initializers and limits.
  std::function<absl::Status(const Attrs& config, Model&)> finish;

  // Our name for a tensor of a published file; nothing for one that holds no weights. May be null.
  std::function<std::optional<std::string>(const std::string& published)> tensor_name;
  std::string head;          // A classifier's last layer, which another class count replaces.
  std::string architecture;  // A language model's class in transformers.

  std::optional<int64_t> CountClasses(const TensorShapes& shapes) const {
    const auto found = shapes.find(head + ".weight");
    if (found == shapes.end() || found->second.empty()) return std::nullopt;
    return found->second.front();
  }
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_MODEL_FAMILY_H_
