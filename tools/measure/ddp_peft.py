"""A LoRA job's model and loss in transformers and PEFT, as a variant of the benchmark's peer."""

from collections.abc import Callable
from functools import partial

import peft
import torch
import transformers
from torch import Tensor, nn

from ddp_variants import Option, Variant
from runs import Settings
from torch_job import mean_loss


class PeftObjective(nn.Module):
    """Gives a batch's mean loss. The base has the job's precision, and the adapter float32."""

    def __init__(self, job: Settings, variant: Variant) -> None:
        super().__init__()
        self.autocasts = job["train"]["precision"] == "bf16"
        base = transformers.AutoModelForCausalLM.from_pretrained(
            job["model"]["pretrained"],
            dtype=torch.bfloat16 if self.autocasts else torch.float32,
            attn_implementation="eager" if Option.PLAIN_ATTENTION in variant else "sdpa",
        )
        lora = dict(job["model"]["lora"])
        if lora.get("target_modules") == ["all-linear"]:
            lora["target_modules"] = "all-linear"
        self.model = peft.get_peft_model(base, peft.LoraConfig(**lora)).train()
        self.loss_of: Callable[..., Tensor] = lambda x, targets: mean_loss(
            job["loss"], base.lm_head(x), targets
        )
        if Option.COMPILED in variant:
            torch._dynamo.config.optimize_ddp = False
            compile_whole = partial(torch.compile, dynamic=False, fullgraph=True)
            self.loss_of = compile_whole(self.loss_of)
            for block in base.model.layers:
                block.forward = compile_whole(block.forward)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocasts):
            features = self.model.get_base_model().model(x.long(), use_cache=False)
            return self.loss_of(features.last_hidden_state, targets)

    def count_flops(self, samples: int, length: int) -> float:
        """Of a step's matrix products, with half for causal attention."""
        linears = [m.weight for m in self.modules() if isinstance(m, nn.Linear)]
        config = self.model.config
        attention = 3 * length * config.num_hidden_layers * config.num_attention_heads
        products = sum((2 + w.requires_grad) * w.numel() for w in linears)
        return float(2 * samples * length * (products + attention * config.head_dim))
