#include "ops/models/language_model.h"

namespace lockstep {

Strings GenerationKeys() {
  return {"do_sample",      "temperature",  "top_k",
          "top_p",          "typical_p",    "m??_length",
          "max_new_tokens", "num_beam*",    "num_return_sequences",
          "*_penalty",      "*_ngram_size", "early_stopping"};
}

FamilyDef LanguageModel(FamilyDef family) {
  using enum ParamType;
  constexpr Bounds kId = {.min = -1, .max = kSize.max};
  family.params.insert(family.params.end(), {{"initializer_range", kFloat, 0.02, kNonNegative},
                                             Optional("bos_token_id", kInt, kId),
                                             Optional("eos_token_id", kInts, kId),
                                             Optional("pad_token_id", kInt, kId)});
  family.fixed["is_causal"] = "true";
  const Strings records = {"_*",
                           "architectures",
                           "*dtype",
                           "transformers*",
                           "unsloth*",
                           "lockstep*",
                           "id2label",
                           "label2id",
                           "num_labels",
                           "task_specific_params",
                           "tokenizer_class",
                           "sep_token_id"};
  const Strings running = {"use_cache",
                           "return_dict*",
                           "output_*",
                           "gradient_checkpointing",
                           "attn_implementation",
                           "is_decoder",
                           "tf_legacy_loss",
                           "cache_implementation",
                           "chunk_size_feed_forward"};
  for (const Strings& keys : {records, running, GenerationKeys()}) {
    family.ignored.insert(family.ignored.end(), keys.begin(), keys.end());
  }
  return family;
}

Param ActivationParam(std::string name, std::string default_value) {
  Param param = Choice(std::move(name), {"gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"});
  param.default_value = std::move(default_value);
  return param;
}

void AddActivation(LayerList& list, std::string name, const std::string& activation) {
  if (activation.starts_with("gelu_")) {
    list.Add(std::move(name), "gelu", {{"approximate", "tanh"}});
  } else {
    list.Add(std::move(name), activation);
  }
}

void AddLanguageHead(LayerList& list, const Attrs& config, const std::string& embedding) {
  Attrs attrs = {{"out_features", config.Get("vocab_size")}, {"bias", false}};
  if (config.GetBool("tie_word_embeddings")) attrs.Set("tie_to", embedding);
  list.Add("lm_head", "linear", std::move(attrs));
}

void FinishLanguageModel(const Attrs& config, Model& model) {
  for (Variable& variable : model.variables) {
    if (variable.is_adapter) continue;
    if (variable.spec.shape.size() == 2) {
      variable.initializer.kind = Initializer::Kind::kNormal;
      variable.initializer.scale = config.GetFloat("initializer_range");
    } else if (variable.name.ends_with(".bias")) {
      variable.initializer = {};
    }
  }
  model.input_rule.explanation =
      absl::StrCat("the model's vocab_size is ", config.GetInt("vocab_size"),
                   "; tokenize with the model's own tokenizer, or if tokens were added to that, "
                   "raise model.config.vocab_size to its size");
}

std::string WithPrefix(const std::string& published, const std::string& prefix) {
  const bool is_whole = published.starts_with(prefix) || published.starts_with("lm_head.");
  return is_whole ? published : prefix + published;
}

}  // namespace lockstep
