// What the language models of Hugging Face's transformers have in common.

#ifndef LOCKSTEP_OPS_MODELS_LANGUAGE_MODEL_H_
#define LOCKSTEP_OPS_MODELS_LANGUAGE_MODEL_H_

#include <string>

#include "ops/models/models.h"

namespace lockstep {

inline constexpr Bounds kBlockCount = {.min = 1, .max = 1000};

// Adds the settings, and the keys to ignore, that every config.json may have.
FamilyDef LanguageModel(FamilyDef family);

// A setting that takes transformers' names for activations, and the layer for its value.
Param ActivationParam(std::string name, std::string default_value);
void AddActivation(LayerList& list, std::string name, const std::string& activation);

// "lm_head", which the config may tie to the layer `embedding`.
void AddLanguageHead(LayerList& list, const Attrs& config, const std::string& embedding);

// Matrices are drawn from a normal distribution and biases are zero. Ids are limited by vocab_size.
void FinishLanguageModel(const Attrs& config, Model& model);

// A file that was saved without the head lacks the `prefix` of the other tensors.
std::string WithPrefix(const std::string& published, const std::string& prefix);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_MODELS_LANGUAGE_MODEL_H_
