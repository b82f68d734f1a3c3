"""Writes tests/models/adapters: PEFT's folders for the tiny models, with PEFT's results.

Run it with the Python of tools/env/models.yaml, after model_fixtures.py.
"""

import shutil

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from model_fixtures import FIXTURES, JOB
from torch_models import evaluate, fine_tune

ADAPTERS = FIXTURES.parent / "adapters"


def load_base(model: str) -> transformers.PreTrainedModel:
    base = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / model, dtype=torch.float32)
    base.name_or_path = base.config.name_or_path = f"tests/models/fixtures/{model}"
    return base


def write_adapter(name: str, model: str, dtype: torch.dtype, config: peft.LoraConfig) -> None:
    config.task_type = "CAUSAL_LM"
    adapted = peft.get_peft_model(load_base(model), config)
    for tensor in adapted.parameters():
        if tensor.requires_grad:
            tensor.data = (0.2 * torch.randn_like(tensor)).to(dtype)
    adapted.save_pretrained(ADAPTERS / name)
    (ADAPTERS / name / "README.md").unlink()

    loaded = peft.PeftModel.from_pretrained(load_base(model), ADAPTERS / name, is_trainable=True)
    data = load_file(FIXTURES / f"{model}.safetensors")
    inputs, targets = data["inputs"].long(), data["targets"]
    results = {"logits": evaluate(loaded, inputs[:2])}
    results["losses"] = torch.tensor(fine_tune(loaded, inputs, targets, JOB))
    save_file(results, ADAPTERS / f"{name}.safetensors")


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(ADAPTERS, ignore_errors=True)
    everywhere = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear")
    write_adapter("llama", "llama", torch.bfloat16, everywhere)
    in_one_layer = peft.LoraConfig(
        r=2, target_modules=["v_proj", "up_proj", "query_key_value"], layers_to_transform=1
    )
    write_adapter("llama_layer", "llama", torch.float32, in_one_layer)
    with_tied_head = peft.LoraConfig(
        r=5, lora_alpha=3, use_rslora=True, target_modules=r".*\.c_(attn|proj)|lm_head"
    )
    write_adapter("gpt2", "gpt2", torch.float16, with_tied_head)


if __name__ == "__main__":
    main()
