"""Writes tests/models/fixtures: tiny models as PyTorch's libraries save them, with their results.

Run it with the Python of tools/env/models.yaml.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torchvision.models import resnet

from tiny_decoders import DECODERS, VOCABULARY, disturb
from torch_models import evaluate, fine_tune

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "models" / "fixtures"
# The tests' jobs have the same settings.
JOB = {
    "optimizer": {"type": "sgd", "lr": 0.02},
    "train": {"batch_size": 8, "micro_batch_size": 4, "steps": 3},
}
SAMPLES = 24


def record(name: str, model: nn.Module, inputs: Tensor, targets: Tensor) -> None:
    results = {
        "inputs": inputs.half(),
        "targets": targets.short(),
        "logits": evaluate(model, inputs[:2]),
    }
    results["losses"] = torch.tensor(fine_tune(model, inputs, targets, JOB))
    save_file(results, FIXTURES / f"{name}.safetensors")


def write_language_model(
    name: str, config: transformers.PretrainedConfig, dtype: torch.dtype
) -> None:
    loader = transformers.AutoModelForCausalLM
    disturb(loader.from_config(config), dtype).to(dtype).save_pretrained(
        FIXTURES / name, max_shard_size="8KB" if name == "llama" else "1MB"
    )
    inputs, targets = torch.randint(VOCABULARY, (2, SAMPLES, 11))
    targets[::3, :4] = -100
    record(name, loader.from_pretrained(FIXTURES / name, dtype=torch.float32), inputs, targets)


def write_resnet(depth: int, width: int) -> None:
    """torchvision's blocks, fewer channels wide, under a config.json like timm's."""
    block, counts = (
        (resnet.BasicBlock, [2] * 4) if depth == 18 else (resnet.Bottleneck, [3, 4, 6, 3])
    )
    model = resnet.ResNet(block, [1] * 4)
    model.inplanes = width
    model.conv1, model.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
    for stage, count in enumerate(counts):
        layer = model._make_layer(block, width << stage, count, stride=2 if stage else 1)
        setattr(model, f"layer{stage + 1}", layer)
    model.fc = nn.Linear(model.inplanes, 5)
    for name, tensor in model.state_dict().items():
        if name.endswith("bn3.weight" if depth == 50 else "bn2.weight"):
            tensor.fill_(0.2)  # Or so narrow a network would magnify rounding errors.
    folder = FIXTURES / f"resnet{depth}"
    folder.mkdir(exist_ok=True)
    tensors = disturb(model, torch.float16).state_dict()
    save_file(
        {k: t.half() if t.is_floating_point() else t for k, t in tensors.items()},
        folder / "model.safetensors",
    )
    inputs = {"input_size": [3, 40, 40], "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]}
    config = {
        "architecture": f"resnet{depth}",
        "num_classes": 5,
        "width": width,
        "pretrained_cfg": inputs,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    record(
        folder.name,
        model,
        torch.randn(SAMPLES, 3, 65, 5).half().float(),
        torch.randint(5, (SAMPLES,)),
    )


def main() -> None:
    torch.manual_seed(0)
    write_language_model("gpt2", DECODERS["gpt2"](), torch.float32)
    write_language_model("llama", DECODERS["llama"](), torch.bfloat16)
    write_resnet(18, width=2)
    write_resnet(50, width=1)
    for name, config in DECODERS.items():
        if name not in ("gpt2", "llama"):
            write_language_model(name, config(), torch.bfloat16)


if __name__ == "__main__":
    main()
