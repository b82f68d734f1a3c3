"""Compares each language model family with transformers, and with PEFT, on small random models.

Each is fine-tuned on 2 ranks, whole and with LoRA, and each side then loads the other's results.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from runs import Settings, read_events, run, train
from tiny_decoders import DECODERS, VOCABULARY, disturb
from torch_models import evaluate, fine_tune

TOLERANCE = 1e-4
STEPS = 6
BATCH = 6
LENGTH = 13
# Each is tried on every family. Without target modules, a family has PEFT's own.
ADAPTERS: dict[str, Settings] = {
    "all-linear": {"r": 3, "lora_alpha": 7, "target_modules": "all-linear"},
    "rsLoRA": {"r": 5, "lora_alpha": 2, "use_rslora": True},
}

type Gaps = Iterator[tuple[str, float]]


def load(folder: Path) -> nn.Module:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    if any(report.values()):
        sys.exit(f"FAILED: from_pretrained reports {report} for {folder}")
    return model


class Family:
    def __init__(self, options: argparse.Namespace, name: str, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.source, self.run = folder / "source", folder / "run"
        model = transformers.AutoModelForCausalLM.from_config(DECODERS[name]())
        disturb(model, torch.bfloat16).bfloat16().save_pretrained(self.source, max_shard_size="6KB")
        self.inputs, self.targets = torch.randint(VOCABULARY, (2, STEPS * BATCH, LENGTH))
        self.targets[::3, :4] = -100
        arrays = {role: str(folder / f"{role}.npy") for role in ("inputs", "targets")}
        np.save(arrays["inputs"], self.inputs)
        np.save(arrays["targets"], self.targets)
        self.job: Settings = {
            "device": "cpu",
            "data": {"train": {"format": "npy"} | arrays, "shuffle": False},
            "loss": {"type": "cross_entropy"},
            "optimizer": {"type": "adamw", "lr": 3e-3, "weight_decay": 0.01},
            "train": {"batch_size": BATCH, "micro_batch_size": 2, "steps": STEPS},
        }

    def write_job(self, model: Settings) -> Path:
        path = self.folder / "job.yaml"
        path.write_text(json.dumps(self.job | {"model": {"pretrained": str(self.source)} | model}))
        return path

    def logits_gap(self, ours: Settings, theirs: nn.Module) -> float:
        given, result = self.folder / "in.safetensors", self.folder / "out.safetensors"
        save_file({"batch": self.inputs[:3].int()}, given)
        run([self.options.logits, str(self.write_job(ours)), str(given), str(result)])
        return float((load_file(result)["batch"] - evaluate(theirs, self.inputs[:3])).abs().max())

    def losses_gap(self, ours: Settings, theirs: nn.Module) -> float:
        train(self.options.lockstep, self.write_job(ours), self.run, 2, {})
        losses = [event["loss"] for event in read_events(self.run / "metrics.jsonl", "step")]
        expected = fine_tune(theirs, self.inputs, self.targets, self.job)
        return float(np.abs(np.subtract(losses, expected)).max())

    def compare_whole(self) -> Gaps:
        model = load(self.source)
        yield "logits", self.logits_gap({}, model)
        yield "losses", self.losses_gap({}, model)
        trained = {"weights": str(self.run / "model.safetensors")}
        yield "our export", self.logits_gap(trained, load(self.run / "huggingface"))

    def compare_lora(self, name: str, lora: Settings) -> Gaps:
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **lora)
        base = load(self.source)
        if base.config.model_type == "smollm3":  # PEFT has no default for it.
            config.target_modules = config.target_modules or {"q_proj", "v_proj"}
        config.fan_in_fan_out = base.config.model_type == "gpt2"
        model = peft.get_peft_model(base, config)
        model.save_pretrained(self.folder / name)
        ours = {"adapter": str(self.folder / name), "lora": lora}
        yield f"{name}: logits", self.logits_gap(ours, model)
        yield f"{name}: losses", self.losses_gap(ours, model)
        trained = {"lora": lora, "weights": str(self.run / "model.safetensors")}
        loaded = peft.PeftModel.from_pretrained(load(self.source), self.run / "adapter")
        yield f"{name}: our adapter", self.logits_gap(trained, loaded)
        merged = self.folder / f"{name}-merged"
        run([self.options.lockstep, "export", str(self.run), "--output", str(merged)])
        yield f"{name}: our export", self.logits_gap(trained, load(merged))

    def compare(self) -> Gaps:
        yield from self.compare_whole()
        for name, lora in ADAPTERS.items():
            yield from self.compare_lora(name, lora)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", required=True)
    parser.add_argument("--logits", required=True, help="the program in tools/logits")
    parser.add_argument("families", nargs="*", choices=list(DECODERS), help="default: all")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(*(f"{m.__name__} {m.__version__}" for m in (torch, transformers, peft)), sep="; ")
    passed = True
    for name in options.families or DECODERS:
        print(name, flush=True)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            for what, gap in Family(options, name, Path(folder)).compare():
                passed &= gap <= TOLERANCE
                print(f"  {what:26} {gap:8.1e}  {'ok' if gap <= TOLERANCE else 'FAILED'}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
