// A job's model as plain data.

#ifndef LOCKSTEP_CORE_MODEL_MODEL_SPEC_H_
#define LOCKSTEP_CORE_MODEL_MODEL_SPEC_H_

#include <string>
#include <vector>

#include "core/base/attrs.h"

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
  std::string name;  // Empty: its index.
  Strings inputs;    // Empty: the previous layer. The batch is "input".
  std::string origin;
  std::vector<LayerSpec> layers;  // Of a block that is repeated.
};

// Globs on whole tensor names.
struct Patterns {
  Strings globs;
  std::string origin;
};

struct ModelSpec {
  std::vector<LayerSpec> layers;
  std::string weights;  // A safetensors file; empty to draw them from the seed.
  Patterns freeze;

  // In place of `layers`: a FamilyDef in the registry, and its settings.
  std::string family;
  Attrs config;
  std::string origin;
  std::string pretrained;  // A Hugging Face folder, whose weights serve unless `weights` is set.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_MODEL_SPEC_H_
