// A job's model as plain data.

#ifndef LOCKSTEP_CORE_MODEL_MODEL_SPEC_H_
#define LOCKSTEP_CORE_MODEL_MODEL_SPEC_H_

#include <string>
#include <string_view>
#include <vector>

#include "core/base/attrs.h"
#include "core/base/status.h"

namespace lockstep {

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

struct ModelSpec {
  std::vector<LayerSpec> layers;
  std::string weights;  // A safetensors file. If empty, the weights are drawn from the seed.
  Patterns freeze;

  // A model may name a FamilyDef in the registry, with its settings, instead of listing `layers`.
  std::string family;
  Attrs config;
  std::string origin;
  std::string pretrained;  // A Hugging Face folder. Its weights are used unless `weights` is set.
  // How `config` changes what the pretrained weights compute, as in "rope_theta from 50 to 10".
  Strings overrides;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_MODEL_SPEC_H_
