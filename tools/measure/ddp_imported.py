"""The peer's side of a job in bench_imported.py: the very module that was imported."""

from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from bench_imported import WORKLOADS
from ddp_model import OneDnnLinear
from ddp_variants import Option, Variant
from runs import Settings

type Inputs = dict[str, Tensor]


class NamedArrays:
    def __init__(self, job: Settings) -> None:
        source = job["data"]["train"]
        self.inputs = {name: torch.from_numpy(np.load(p)) for name, p in source["inputs"].items()}
        self.targets = torch.from_numpy(np.load(source["targets"]))

    def take(self, samples: Tensor | slice) -> tuple[Inputs, Tensor]:
        return {name: x[samples] for name, x in self.inputs.items()}, self.targets[samples]

    def batches(self, job: Settings) -> Iterator[Tensor]:
        return cycle(torch.arange(len(self.targets)).split(job["train"]["batch_size"]))


class ImportedObjective(nn.Module):
    """Gives a batch's mean loss at the job's precision."""

    def __init__(self, job: Settings, variant: Variant) -> None:
        super().__init__()
        self.build = WORKLOADS[Path(job["model"]["graph"]).name].build
        self.model = self.build()
        self.model.load_state_dict(load_file(job["model"]["weights"]))
        self.autocasts = job["train"]["precision"] == "bf16"
        self.channels_last = Option.CHANNELS_LAST in variant
        if self.channels_last:
            self.model.to(memory_format=torch.channels_last)
        if Option.PLAIN_ATTENTION in variant:
            self.model.set_attn_implementation("eager")
        for module in self.model.modules():
            if type(module) is nn.Linear and Option.ONEDNN_LINEAR in variant:
                module.__class__ = OneDnnLinear
        self.loss_of: Callable[[Inputs, Tensor], Tensor] = self._loss_of
        if Option.COMPILED in variant:
            torch._dynamo.config.optimize_ddp = False
            self.loss_of = torch.compile(self.loss_of, dynamic=False)

    def _loss_of(self, inputs: Inputs, targets: Tensor) -> Tensor:
        output = self.model(**inputs)
        return nn.functional.cross_entropy(getattr(output, "logits", output), targets)

    def forward(self, inputs: Inputs, targets: Tensor) -> Tensor:
        if self.channels_last:
            inputs = {name: x.to(memory_format=torch.channels_last) for name, x in inputs.items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocasts):
            return self.loss_of(inputs, targets)

    def count_flops(self, batch_size: int, examples: Inputs) -> float:
        """Of the matrix products and convolutions in a step."""
        model = self.build()
        if hasattr(model, "set_attn_implementation"):
            model.set_attn_implementation("eager")
        with FlopCounterMode(display=False) as counter:
            output = model(**examples)
            (logits := getattr(output, "logits", output)).sum().backward()
        return float(counter.get_total_flops() / len(logits) * batch_size)
