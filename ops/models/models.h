// The families of published models, each a list of ordinary layers, and what they share.

#ifndef LOCKSTEP_OPS_MODELS_MODELS_H_
#define LOCKSTEP_OPS_MODELS_MODELS_H_

#include <string>
#include <vector>

#include "core/model/model_family.h"

namespace lockstep {

// Adds all the built-in families.
void RegisterModels(Registry& registry);

void RegisterGpt2(Registry& registry);
void RegisterDecoders(Registry& registry);
void RegisterResNet(Registry& registry);

class LayerList {
 public:
  // Appends a layer and returns its name. With no `inputs`, the layer takes the previous one.
  std::string Add(std::string name, std::string type, Attrs attrs = {}, Strings inputs = {}) {
    layers_.push_back({std::move(type), std::move(attrs), std::move(name), std::move(inputs)});
    return last();
  }
  std::string last() const { return layers_.back().name; }

  std::vector<LayerSpec> Finish() && { return std::move(layers_); }

 private:
  std::vector<LayerSpec> layers_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_MODELS_MODELS_H_
