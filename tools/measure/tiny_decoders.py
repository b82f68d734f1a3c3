"""Small configs of odd sizes, which between them use every option of each language model family."""

from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import nn

VOCABULARY = 37
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
SIZES = TOKENS | {
    "hidden_size": 18,
    "intermediate_size": 23,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32,
    "pad_token_id": 3,
}
# With heads of 10 features, each method keeps, blends and divides some of the frequencies.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 24,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 2.0,
    "beta_fast": 1.1,
    "beta_slow": 0.3,
    "original_max_position_embeddings": 16,
}


def plain_rope(theta: float) -> dict[str, object]:
    return {"rope_type": "default", "rope_theta": theta}


DECODERS: dict[str, Callable[[], transformers.PretrainedConfig]] = {
    "gpt2": partial(
        transformers.GPT2Config,
        n_positions=16,
        n_embd=12,
        n_layer=2,
        n_head=3,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        **TOKENS,
    ),
    "llama": partial(
        transformers.LlamaConfig,
        hidden_size=16,
        intermediate_size=28,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=6,
        max_position_embeddings=32,
        rope_parameters=plain_rope(50.0),
        pad_token_id=3,
        **TOKENS,
    ),
    "llama3": partial(
        transformers.LlamaConfig,
        head_dim=10,
        rope_parameters=LLAMA3_ROPE,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        **SIZES,
    ),
    "mistral": partial(
        transformers.MistralConfig,
        head_dim=4,
        sliding_window=5,
        rope_parameters=plain_rope(30.0),
        **SIZES,
    ),
    "qwen2": partial(
        transformers.Qwen2Config,
        use_sliding_window=True,
        sliding_window=4,
        max_window_layers=2,
        rope_parameters=plain_rope(70.0),
        **SIZES,
    ),
    "qwen3": partial(transformers.Qwen3Config, head_dim=10, rope_parameters=YARN_ROPE, **SIZES),
    "smollm3": partial(
        transformers.SmolLM3Config,
        no_rope_layer_interval=2,
        use_sliding_window=True,
        sliding_window=3,
        rope_parameters=plain_rope(90.0),
        **SIZES,
    ),
    "gemma3": partial(
        transformers.Gemma3TextConfig,
        head_dim=8,
        query_pre_attn_scalar=5,
        sliding_window=4,
        sliding_window_pattern=2,
        final_logit_softcapping=1.5,
        rope_parameters={
            "sliding_attention": plain_rope(20.0),
            "full_attention": {"rope_type": "linear", "rope_theta": 200.0, "factor": 3.0},
        },
        **SIZES,
    ),
}


def disturb(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Leaves no bias at 0 and no scale at 1, and only values that `dtype` holds."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_((tensor + 0.1 * torch.randn_like(tensor)).to(dtype))
    return model
