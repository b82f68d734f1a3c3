// A job's model as plain data.

#ifndef LOCKSTEP_CORE_MODEL_MODEL_SPEC_H_
#define LOCKSTEP_CORE_MODEL_MODEL_SPEC_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/attrs.h"
#include "core/base/status.h"

namespace lockstep {

struct GraphFile;

// A loss or an optimizer from the registry, with its settings.
struct Component {
  std::string type;
  Attrs attrs;
  std::string origin;
};

struct LayerSpec {
  std::string type;
  Attrs attrs;
  std::string name;  // If empty, the name is the layer's index.
  Strings inputs;    // If empty, the input is the previous layer. The batch is "input".
  std::string origin;
  std::vector<LayerSpec> layers;  // The layers of a repeated block.
};

// Globs on whole tensor names.
struct Patterns {
  Strings globs;
  std::string origin;
};

bool Matches(const Patterns& patterns, const std::string& name);

// Fails on a pattern that matches none of `names`. `key` is what the user calls the patterns.
absl::Status CheckAllMatch(const Patterns& patterns, std::string_view key, const Strings& names);

// Low-rank adapters, with PEFT's names and defaults. A target module M gives
// M(x) + scaling() B A dropout(x), and all that is not an adapter is frozen.
struct LoraSpec {
  static constexpr std::string_view kAllLinear = "all-linear";  // All but lm_head.
  // What follows a module's name in the names of A [r, in] and B [out, r].
  static constexpr std::string_view kA = ".lora_A.weight";
  static constexpr std::string_view kB = ".lora_B.weight";

  double scaling() const;
  // A target is kAllLinear, a module's name, or the end of that after a dot.
  bool Targets(std::string_view module) const;

  int64_t r = 8;
  double lora_alpha = 8;
  double lora_dropout = 0;
  bool use_rslora = false;
  Strings target_modules;  // If empty, they are the family's, or else kAllLinear.
  std::string origin;
};

struct ModelSpec {
  std::vector<LayerSpec> layers;
  std::string weights;  // A safetensors file. If empty, the weights are drawn from the seed.
  Patterns freeze;
  std::optional<LoraSpec> lora;

  // A model may name a FamilyDef in the registry, with its settings, instead of listing `layers`.
  std::string family;
  Attrs config;
  std::string origin;
  std::string pretrained;  // A Hugging Face folder. Its weights are used unless `weights` is set.
  // How `config` changes what the pretrained weights compute, as in "rope_theta from 50 to 10".
  Strings overrides;
  std::string adapter;  // A PEFT folder with the adapters to start from. It needs `lora`.

  // Or it is imported: `graph` is the folder that lockstep.from_torch wrote, and `graph_file` is
  // what that holds. The folder's weights are used unless `weights` is set.
  std::string graph;
  std::shared_ptr<const GraphFile> graph_file;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_MODEL_SPEC_H_
