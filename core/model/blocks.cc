#include "core/model/blocks.h"

#include <map>

#include "core/base/text.h"
#include "core/model/layer.h"

namespace lockstep {
namespace {

class Unroller {
 public:
  explicit Unroller(const Registry& registry) : registry_(registry) {}

  // Appends `layers`, which take `input`, and returns the full name of their output.
  absl::StatusOr<std::string> Add(const std::vector<LayerSpec>& layers, const std::string& prefix,
                                  const std::string& input) {
    Scope scope = {{std::string(kBatchName), input}};
    std::string previous = input;
    for (size_t index = 0; index < layers.size(); ++index) {
      LayerSpec layer = layers[index];
      const std::string local = layer.name.empty() ? absl::StrCat(index) : layer.name;
      layer.name = prefix + local;
      LS_TRY_ASSIGN(const LayerDef* def, At(layer.origin, registry_.Find<LayerDef>(layer.type)));
      LS_TRY(At(layer.origin, At(DescribeLayer(layer), Connect(layer, local, scope, previous))));
      if (def->repeats_layers) {
        LS_TRY_ASSIGN(const int64_t count,
                      At(layer.origin, At(DescribeLayer(layer), CountCopies(*def, layer))));
        previous = layer.inputs.front();
        for (int64_t copy = 0; copy < count; ++copy) {
          LS_TRY_ASSIGN(previous,
                        Add(layer.layers, absl::StrCat(layer.name, ".", copy, "."), previous));
        }
      } else {
        previous = layer.name;
        unrolled_.push_back(std::move(layer));
      }
      scope[local] = previous;
    }
    return previous;
  }

  std::vector<LayerSpec> Finish() && { return std::move(unrolled_); }

 private:
  using Scope = std::map<std::string, std::string>;  // Maps local names to full names.

  absl::Status Connect(LayerSpec& layer, const std::string& local, const Scope& scope,
                       const std::string& previous) const {
    if (std::ssize(unrolled_) == kMaxLayers) {
      return Invalid("the model has more than ", FormatCount(kMaxLayers), " layers; lower count");
    }
    LS_TRY(CheckLayerNames(local, layer.inputs, scope, /*is_in_block=*/local != layer.name));
    for (std::string& name : layer.inputs) name = scope.at(name);
    if (layer.inputs.empty()) layer.inputs = {previous};
    return absl::OkStatus();
  }

  static absl::StatusOr<int64_t> CountCopies(const LayerDef& def, const LayerSpec& block) {
    if (block.inputs.size() > 1)
      return Invalid("it takes one input; join several with add or concat");
    if (block.layers.empty()) return Invalid("it has no layers; list them under 'layers'");
    LS_TRY_ASSIGN(const Attrs attrs, CompleteAttrs(def.params, block.attrs));
    return attrs.GetInt("count");
  }

  const Registry& registry_;
  std::vector<LayerSpec> unrolled_;
};

}  // namespace

absl::StatusOr<std::vector<LayerSpec>> UnrollBlocks(const Registry& registry,
                                                    const std::vector<LayerSpec>& layers) {
  Unroller unroller(registry);
  LS_TRY(unroller.Add(layers, "", std::string(kBatchName)).status());
  return std::move(unroller).Finish();
}

std::string DescribeLayer(const LayerSpec& layer) {
  return absl::StrCat("layer '", layer.name, "' (", layer.type, ")");
}

}  // namespace lockstep
