// The decoder that Llama and its relatives share. Each family has only some of its settings, and
// what a family lacks is off.

#ifndef LOCKSTEP_OPS_MODELS_DECODER_H_
#define LOCKSTEP_OPS_MODELS_DECODER_H_

#include <functional>

#include "ops/models/language_model.h"

namespace lockstep {

// The ways in which the families differ although no setting says so.
struct DecoderStyle {
  bool has_qkv_bias = false;  // The attention's output then has none.
  bool norms_queries_and_keys = false;
  bool norms_branches = false;    // Each branch is normalized again before it is added.
  double norm_offset = 0;         // A norm's scale is its weight plus this.
  bool scales_embedding = false;  // By the square root of its width.
  // Whether a block attends within `sliding_window`, if the config has no `layer_types`.
  std::function<bool(const Attrs& config, int64_t block)> slides;
};

// Whether a block has rotary positions.
bool Rotates(const Attrs& config, int64_t block);

// Completes a family that has its own `params` and `architecture`.
FamilyDef Decoder(FamilyDef family, const DecoderStyle& style);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_MODELS_DECODER_H_
