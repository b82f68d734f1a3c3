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
  // The name of a classifier's setting for its number of classes. If the setting is absent, it is
  // the number of classes that the data names.
  static constexpr std::string_view kClasses = "num_classes";

  // A name such as "rope_scaling.factor" stands for a key of a map in the published config.
  Params params;
  // What transformers takes for the optional settings that a config.json lacks. There, null unsets
  // them.
  Attrs published_defaults;
  // Options of the published config for which only one value is supported, in YAML's spelling.
  std::map<std::string, std::string> fixed;
  // Globs for the keys of the published config that do not affect the computation.
  Strings ignored;

  // Lists the model's layers, each with its full name. Errors need not name the model.
  std::function<absl::StatusOr<std::vector<LayerSpec>>(const Attrs& config)> layers;
  std::map<std::string, LayerDef> own_layers;  // Types that only this family uses.
  // Sets the family's initializers and limits on the built model.
  std::function<absl::Status(const Attrs& config, Model&)> finish;

  // Maps a tensor's name in a published file to its name here, or to nullopt if the tensor holds no
  // weights. It may be null.
  std::function<std::optional<std::string>(const std::string& published)> tensor_name;
  // The name of a classifier's last layer, which is replaced if the number of classes changes.
  std::string head;
  // The tensors with a row for each token, which gain rows if `vocab_size` is raised.
  Strings token_tables;
  Strings lora_targets;      // PEFT's default target modules, if it has any for the family.
  std::string architecture;  // A language model's class in transformers.

  std::optional<int64_t> CountClasses(const TensorShapes& shapes) const {
    const auto found = shapes.find(head + ".weight");
    if (found == shapes.end() || found->second.empty()) return std::nullopt;
    return found->second.front();
  }
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_MODEL_FAMILY_H_
