"""Compares published models in Lockstep and in PyTorch, from raw text to a model that loads back.

For each it compares the outputs, the losses of fine-tuning on 2 ranks, and the result's outputs
once PyTorch has loaded it. Language models also go through tools/tokens.py and `lockstep generate`.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from runs import Settings, describe_machine, read_events, train
from torch_models import evaluate, fine_tune

TOLERANCE = 1e-3
STEPS = 10
ROOT = Path(__file__).resolve().parents[2]
ADAMW = {"type": "adamw", "lr": 5e-5, "weight_decay": 0.01}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}

type Differences = Iterator[tuple[str, float]]


def output_of(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(result.args)} failed:\n{result.stderr}")
    return result.stdout.removesuffix("\n")


def tokens(*arguments: object) -> str:
    return output_of(sys.executable, "-B", ROOT / "tools" / "tokens.py", *arguments)


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {failure}")


def make_job(model: Settings, data: Settings, optimizer: Settings, batch: int) -> Settings:
    return {
        "device": "cpu",
        "data": {"train": data, "shuffle": False},
        "model": model,
        "loss": {"type": "cross_entropy"},
        "optimizer": optimizer,
        "train": {
            "batch_size": batch,
            "micro_batch_size": batch // 2,
            "steps": STEPS,
            "clip_grad_norm": 1.0,
        },
    }


class Comparison:
    """One model's, in a folder of its own."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.run = folder / "run"
        self.arrays = {
            "format": "npy",
            "inputs": f"{folder}/data-inputs.npy",
            "targets": f"{folder}/data-targets.npy",
        }

    def download(self, name: str) -> Path:
        folder: Path = self.options.models / name.split("/")[1]
        if not (folder / ".complete").exists():
            wanted = ["*.json", "*.jinja", "merges.txt", "model.safetensors"]
            snapshot_download(name, local_dir=folder, allow_patterns=wanted, ignore_patterns="*/*")
            (folder / ".complete").touch()
        return folder

    def write(self, job: Settings) -> Path:
        (self.folder / "job.yaml").write_text(json.dumps(job))
        return self.folder / "job.yaml"

    def compare_outputs(self, job: Settings, model: nn.Module, inputs: Tensor) -> float:
        given, result = self.folder / "in.safetensors", self.folder / "out.safetensors"
        save_file({"batch": inputs.contiguous()}, given)
        output_of(self.options.logits, self.write(job), given, result)
        return float((load_file(result)["batch"] - evaluate(model, inputs)).abs().max())

    def compare_losses(
        self, job: Settings, model: nn.Module, inputs: Tensor, targets: Tensor
    ) -> float:
        train(self.options.lockstep, self.write(job), self.run, 2, {})
        ours = [event["loss"] for event in read_events(self.run / "metrics.jsonl", "step")]
        theirs = fine_tune(model, inputs, targets, job)
        print(f"  the loss goes from {ours[0]:.4f} to {ours[-1]:.4f}")
        job["model"]["weights"] = str(self.run / "model.safetensors")
        return float(max(abs(a - b) for a, b in zip(ours, theirs, strict=True)))

    def compare_language_model(
        self, job: Settings, inputs: Tensor, targets: Tensor, *flags: str
    ) -> Differences:
        loader = transformers.AutoModelForCausalLM.from_pretrained
        source = job["model"]["pretrained"]
        model = loader(source, dtype=torch.float32, **job["model"].get("config", {}))
        yield "outputs", self.compare_outputs(job, model, inputs[:2])
        yield "losses", self.compare_losses(job, model, inputs, targets)

        exported = self.run / "huggingface"
        model, report = loader(exported, output_loading_info=True)
        require(not any(report.values()), f"from_pretrained reports {report}")
        yield "outputs once loaded back", self.compare_outputs(job, model, inputs[:2])

        prompt = tokens("encode", exported, "What is data parallelism?", *flags)
        ours = output_of(
            self.options.lockstep,
            "generate",
            self.run,
            "--prompt-ids",
            prompt,
            "--temperature=0",
            "--max-new-tokens=12",
        )
        ids = torch.tensor([json.loads(f"[{prompt}]")])
        theirs = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False
        )[0].tolist()
        require(json.loads(f"[{ours}]") == theirs, f"generate gives {ours}, not {theirs}")
        text = transformers.AutoTokenizer.from_pretrained(exported).decode(theirs)
        require(tokens("decode", exported, ours) == text, "tokens.py decodes other text")
        print(f"  both generate {text[-70:]!r}")

    def gpt2(self) -> Differences:
        source = self.download("distilbert/distilgpt2")
        text, length = ROOT / "docs" / "dev" / "architecture.md", 64
        tokens("text", source, text, "-o", self.folder / "text.bin")
        ids = torch.from_numpy(
            np.fromfile(self.folder / "text.bin", "<u2", offset=1024).astype("i4")
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        expected = [*tokenizer.encode(text.read_text()), tokenizer.eos_token_id]
        require(ids.tolist() == expected, "tokens.py gives other ids than transformers")
        windows = ids.unfold(0, length + 1, length)
        data = {
            "format": "tokens",
            "path": str(self.folder / "text.bin"),
            "sequence_length": length,
        }
        job = make_job({"pretrained": str(source), "config": NO_DROPOUT}, data, ADAMW, 2)
        yield from self.compare_language_model(job, windows[:, :-1], windows[:, 1:])

    def llama(self) -> Differences:
        source = self.download("HuggingFaceTB/SmolLM2-135M-Instruct")
        chats = [
            [
                {"role": "user", "content": f"What is {n} squared?"},
                {"role": "assistant", "content": f"It is {n * n}."},
                {"role": "user", "content": "Doubled?"},
                {"role": "assistant", "content": f"That makes {2 * n * n}."},
            ][: 2 + n % 2 * 2]
            for n in range(2 * STEPS)
        ]
        (self.folder / "chat.jsonl").write_text(
            "".join(json.dumps({"messages": c}) + "\n" for c in chats)
        )
        tokens("chat", source, self.folder / "chat.jsonl", "-o", self.folder / "data")
        inputs, targets = (torch.from_numpy(np.load(self.arrays[k])) for k in ("inputs", "targets"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        for chat, x, y in zip(chats, inputs, targets, strict=True):
            ids = tokenizer.apply_chat_template(chat, return_dict=False)
            require(x.tolist()[: len(ids) - 1] == ids[:-1], "tokens.py renders another chat")
            answers = "".join(f"{m['content']}{tokenizer.eos_token}\n" for m in chat[1::2])
            require(tokenizer.decode(y[y >= 0]) == answers, "tokens.py masks other tokens")
        job = make_job({"pretrained": str(source)}, self.arrays, ADAMW, 2)
        yield from self.compare_language_model(job, inputs, targets, "--chat")

    def resnet18(self, freeze: list[str], lr: float) -> Differences:
        """Each of ten classes is a smooth random pattern, under noise of the same kind."""
        source = self.download("timm/resnet18.a1_in1k")
        model = timm.create_model("resnet18")
        model.load_state_dict(load_file(source / "model.safetensors"))
        targets = torch.randint(10, (16 * STEPS,))
        coarse = torch.randn(10, 3, 8, 8)[targets] + 0.3 * torch.randn(len(targets), 3, 8, 8)
        inputs = nn.functional.interpolate(coarse, size=64, mode="bicubic")
        np.save(self.arrays["inputs"], inputs)
        np.save(self.arrays["targets"], targets)
        spec = {"pretrained": str(source), "freeze": freeze}
        job = make_job(spec, self.arrays, {"type": "sgd", "lr": lr, "momentum": 0.9}, 16)
        large = nn.functional.interpolate(coarse[:2], size=224, mode="bicubic")
        yield "outputs", self.compare_outputs(job, model, large)

        # A ReLU whose input is within rounding of zero can change a gradient by some percent.
        single = fine_tune(copy.deepcopy(model), inputs, targets, job)
        double = fine_tune(copy.deepcopy(model).double(), inputs.double(), targets, job)
        own_error = np.abs(np.subtract(single, double)).max()
        print(f"  PyTorch's losses in float32 and float64 differ by {own_error:.1e}")
        yield "losses", self.compare_losses(job, model, inputs, targets)
        model.load_state_dict(load_file(self.run / "model.safetensors"))
        yield "outputs once loaded back", self.compare_outputs(job, model, large)

    def deeper_resnets(self) -> Differences:
        """torchvision's, with random weights, and the statistics of one batch."""
        inputs = torch.randn(4, 3, 64, 64)
        for depth in (34, 50):
            model = torchvision.models.get_model(f"resnet{depth}")
            torch.optim.swa_utils.update_bn([inputs], model)
            save_file(model.state_dict(), weights := self.folder / "weights.safetensors")
            spec = {"type": "resnet", "config": {"depth": depth}, "weights": str(weights)}
            job = make_job(spec, self.arrays, ADAMW, 2)
            yield f"outputs at depth {depth}", self.compare_outputs(job, model, inputs)


CASES: dict[str, Callable[[Comparison], Differences]] = {
    "distilgpt2": Comparison.gpt2,
    "smollm2": Comparison.llama,
    "resnet18": lambda c: c.resnet18(freeze=[], lr=1e-4),
    "resnet18-frozen-norms": lambda c: c.resnet18(["*bn?.*", "*.downsample.1.*"], lr=1e-3),
    "deeper-resnets": Comparison.deeper_resnets,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", required=True)
    parser.add_argument("--logits", required=True, help="the program in tools/logits")
    parser.add_argument("--models", type=Path, required=True, help="where downloads are kept")
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="default: all")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    libraries = (torch, transformers, timm, torchvision)
    print(describe_machine(), *(f"{m.__name__} {m.__version__}" for m in libraries), sep="; ")
    passed = True
    for name in options.cases or CASES:
        print(name, flush=True)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            for what, difference in CASES[name](Comparison(options, Path(folder))):
                is_close = difference <= TOLERANCE
                passed &= is_close
                print(
                    f"  {what:26} {difference:8.1e}  {'ok' if is_close else 'FAILED'}", flush=True
                )
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
