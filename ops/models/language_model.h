// What the language models of Hugging Face's transformers have in common.

#ifndef LOCKSTEP_OPS_MODELS_LANGUAGE_MODEL_H_
#define LOCKSTEP_OPS_MODELS_LANGUAGE_MODEL_H_

#include <string>

#include "ops/models/models.h"

namespace lockstep {

inline constexpr Bounds kBlockCount = {.min = 1, .max = 1000};

// Globs for the settings for generation that an older config.json may hold.
Strings GenerationKeys();

// Adds the settings, and the keys to ignore, that every config.json may have.
FamilyDef LanguageModel(FamilyDef family);

// ActivationParam declares a setting that takes transformers' names for activations. AddActivation
// adds the layer for such a name.
Param ActivationParam(std::string name, std::string default_value);
void AddActivation(LayerList& list, std::string name, const std::string& activation);

// Adds the layer "lm_head". The config may tie its weight to the layer `embedding`.
void AddLanguageHead(LayerList& list, const Attrs& config, const std::string& embedding);

// Matrices are drawn from a normal distribution and biases are zero. Ids are limited by vocab_size.
void FinishLanguageModel(const Attrs& config, Model& model);

// Adds `prefix` to a published tensor name that lacks it, as in a file that was saved without the
// head. The head's own tensors have no prefix.
std::string WithPrefix(const std::string& published, const std::string& prefix);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_MODELS_LANGUAGE_MODEL_H_
