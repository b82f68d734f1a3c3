#include "core/data/data_spec.h"

namespace lockstep {

Strings DataSource::Paths() const {
  Strings paths = {path, inputs, targets, masks};
  for (const NamedArray& array : named_inputs) paths.push_back(array.path);
  std::erase(paths, "");
  return paths;
}

}  // namespace lockstep
