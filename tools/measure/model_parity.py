"""Compares published models in Lockstep and in PyTorch, from raw text to a model that loads back.

For each it compares the outputs, the losses of fine-tuning on 2 ranks, and the result's outputs
once PyTorch has loaded it. Language models also go through tools/tokens.py and `lockstep generate`.

A ResNet whose batch norms train magnifies rounding: a ReLU or a maximum that is within rounding of
a tie can go either way, and that changes the gradients of all earlier layers. Its training is
therefore compared with PyTorch in float64, by `compare_first_update` and `compare_noisy_losses`.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import timm
import torch
import torchvision
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from runs import Settings, describe_machine, read_events, train
from torch_models import evaluate, fine_tune

TOLERANCE = 1e-3
STEPS = 10
UPDATE_TOLERANCE = 1e-4  # Relative. Rounding alone gives about 2e-5, and a tie up to 1e-2.
UPDATE_ATTEMPTS = 16  # About half of all batches have a tie.
NOISE_RUNS = 6
NOISE_MARGIN = 15  # PyTorch's own largest gaps are about 6 times the geometric mean.
ROOT = Path(__file__).resolve().parents[2]
ADAMW = {"type": "adamw", "lr": 5e-5, "weight_decay": 0.01}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


class Difference(NamedTuple):
    what: str
    size: float
    limit: float = TOLERANCE


type Differences = Iterator[Difference]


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


def name_arrays(prefix: Path) -> Settings:
    return {"format": "npy", "inputs": f"{prefix}-inputs.npy", "targets": f"{prefix}-targets.npy"}


def save_arrays(data: Settings, inputs: Tensor, targets: Tensor) -> None:
    np.save(data["inputs"], inputs)
    np.save(data["targets"], targets)


def largest_gap(first: list[float], second: list[float]) -> float:
    return float(np.max([abs(a - b) for a, b in zip(first, second, strict=True)]))


class Comparison:
    """Compares one model, and keeps its files in a folder of its own."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.run = folder / "run"
        self.arrays = name_arrays(folder / "data")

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

    def train_in_lockstep(self, job: Settings) -> list[float]:
        """Gives each step's loss, and points the job at the trained weights."""
        train(self.options.lockstep, self.write(job), self.run, 2, {})
        losses = [event["loss"] for event in read_events(self.run / "metrics.jsonl", "step")]
        print(f"  the loss goes from {losses[0]:.4f} to {losses[-1]:.4f}")
        job["model"]["weights"] = str(self.run / "model.safetensors")
        return losses

    def compare_losses(
        self, job: Settings, model: nn.Module, inputs: Tensor, targets: Tensor
    ) -> Difference:
        theirs = fine_tune(model, inputs, targets, job)
        return Difference("losses", largest_gap(self.train_in_lockstep(job), theirs))

    def compare_noisy_losses(
        self, job: Settings, model: nn.Module, inputs: Tensor, targets: Tensor
    ) -> Difference:
        """Allows Lockstep a multiple of the gap between PyTorch's float32 and float64 losses.

        That gap varies twentyfold with the rounding, so it is taken as the geometric mean of
        several runs. All but the first have inputs that are changed in their last bits.
        """
        exact = fine_tune(copy.deepcopy(model).double(), inputs.double(), targets, job)
        gaps = []
        for run in range(NOISE_RUNS):
            noise = torch.finfo(inputs.dtype).eps * torch.randn_like(inputs) if run > 0 else 0
            losses = fine_tune(copy.deepcopy(model), inputs + inputs * noise, targets, job)
            gaps.append(largest_gap(losses, exact))
        print(f"  PyTorch's float32 losses are {min(gaps):.1e} to {max(gaps):.1e} from float64")
        gap = largest_gap(self.train_in_lockstep(job), exact)
        return Difference("losses, from float64", gap, NOISE_MARGIN * geometric_mean(gaps))

    def compare_first_update(
        self, job: Settings, model: nn.Module, inputs: Tensor, targets: Tensor
    ) -> Difference:
        """Gives the largest error in any tensor's first update, relative to that update.

        A tie spoils only its own batch, while a wrong formula spoils every batch, so batches are
        drawn until one agrees. The rate is large so that rounding the weights hides no error.
        """
        job = copy.deepcopy(job)
        job["data"]["train"] = name_arrays(self.folder / "batch")
        job["optimizer"]["lr"] = 1e3
        job["train"]["steps"] = 1
        before = model.state_dict()
        errors = []
        for _ in range(UPDATE_ATTEMPTS):
            batch = torch.randperm(len(inputs))[: job["train"]["batch_size"]]
            save_arrays(job["data"]["train"], inputs[batch], targets[batch])
            train(self.options.lockstep, self.write(job), self.run, 2, {})
            ours = load_file(self.run / "model.safetensors")
            exact = copy.deepcopy(model).double()
            fine_tune(exact, inputs[batch].double(), targets[batch], job)
            by_tensor = [
                torch.dist(ours[name], weight) / torch.dist(before[name], weight)
                for name, weight in exact.named_parameters()
            ]
            errors.append(torch.stack(by_tensor).max().item())
            if errors[-1] <= UPDATE_TOLERANCE:
                break
        print("  by batch, the first update is off by", ", ".join(f"{e:.1e}" for e in errors))
        return Difference("first update, from float64", float(np.min(errors)), UPDATE_TOLERANCE)

    def compare_language_model(
        self, job: Settings, inputs: Tensor, targets: Tensor, *flags: str
    ) -> Differences:
        loader = transformers.AutoModelForCausalLM.from_pretrained
        source = job["model"]["pretrained"]
        model = loader(source, dtype=torch.float32, **job["model"].get("config", {}))
        yield Difference("outputs", self.compare_outputs(job, model, inputs[:2]))
        yield self.compare_losses(job, model, inputs, targets)

        exported = self.run / "huggingface"
        model, report = loader(exported, output_loading_info=True)
        require(not any(report.values()), f"from_pretrained reports {report}")
        yield Difference("outputs once loaded back", self.compare_outputs(job, model, inputs[:2]))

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
        save_arrays(self.arrays, inputs, targets)
        spec = {"pretrained": str(source), "freeze": freeze, "config": {"num_classes": 1000}}
        job = make_job(spec, self.arrays, {"type": "sgd", "lr": lr, "momentum": 0.9}, 16)
        job["data"]["normalize"] = {"mean": 0, "std": 1}
        large = nn.functional.interpolate(coarse[:2], size=224, mode="bicubic")
        yield Difference("outputs", self.compare_outputs(job, model, large))

        if freeze:
            yield self.compare_losses(job, model, inputs, targets)
        else:
            yield self.compare_first_update(job, model, inputs, targets)
            yield self.compare_noisy_losses(job, model, inputs, targets)
        model.load_state_dict(load_file(self.run / "model.safetensors"))
        yield Difference("outputs once loaded back", self.compare_outputs(job, model, large))

    def resnet18_inputs(self) -> Differences:
        """Compares images of noise, which shows any difference, after each side's preprocessing."""
        source = self.download("timm/resnet18.a1_in1k")
        sizes = [(375, 500), (500, 333), (224, 224), (32, 32), (97, 1001), (1601, 1200)]
        images = [Image.fromarray(torch.randint(256, (*s, 3)).byte().numpy()) for s in sizes]
        folder = self.folder / "images"
        for i, image in enumerate(images):
            (folder / str(i)).mkdir(parents=True)
            image.save(path := folder / str(i) / f"a.{('png', 'jpg', 'webp')[i % 3]}")
            images[i] = Image.open(path)
        data = {"format": "image_folder", "path": str(folder)}
        job = make_job({"pretrained": str(source)}, data, ADAMW, 6)
        job["train"]["steps"] = 1
        self.train_in_lockstep(job)

        def predict(job_or_run: Path, prefix: str) -> Tensor:
            table = output_of(self.options.lockstep, "predict", job_or_run, "--inputs", folder)
            header, *rows = (line.split(",") for line in table.splitlines())
            wanted = [i for i, name in enumerate(header) if name.startswith(prefix)]
            return torch.tensor([[float(row[i]) for i in wanted] for row in rows])

        def prepare(model: nn.Module) -> Tensor:
            transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
            return torch.stack([transform(image) for image in images])

        exported = timm.create_model(f"local-dir:{self.run / 'huggingface'}", pretrained=True)
        theirs = evaluate(exported, prepare(exported)).softmax(1)
        gap = (predict(self.run, "probability_") - theirs).abs().max()
        yield Difference("served from the export", float(gap))

        # A model that only flattens, beside the run's data.json, predicts its own inputs.
        save_file({}, self.run / "none.safetensors")
        job["model"] = {
            "layers": [{"type": "flatten"}],
            "weights": str(self.run / "none.safetensors"),
        }
        job["loss"] = {"type": "mse"}
        published = timm.create_model(f"local-dir:{source}")
        ours = predict(self.write(job), "prediction_").reshape(len(images), 3, -1)
        std = torch.tensor(published.pretrained_cfg["std"])[:, None]
        gap = ((ours - prepare(published).flatten(2)) * std).abs().max()
        yield Difference("inputs, from 0 to 1", float(gap), 2 / 255)

    def deeper_resnets(self) -> Differences:
        """torchvision's, with random weights, and the statistics of one batch."""
        inputs = torch.randn(4, 3, 64, 64)
        for depth in (34, 50):
            model = torchvision.models.get_model(f"resnet{depth}")
            torch.optim.swa_utils.update_bn([inputs], model)
            save_file(model.state_dict(), weights := self.folder / "weights.safetensors")
            spec = {"type": "resnet", "config": {"depth": depth}, "weights": str(weights)}
            job = make_job(spec, self.arrays, ADAMW, 2)
            yield Difference(f"outputs at depth {depth}", self.compare_outputs(job, model, inputs))


CASES: dict[str, Callable[[Comparison], Differences]] = {
    "distilgpt2": Comparison.gpt2,
    "smollm2": Comparison.llama,
    "resnet18": lambda c: c.resnet18(freeze=[], lr=1e-4),
    "resnet18-frozen-norms": lambda c: c.resnet18(["*bn?.*", "*.downsample.1.*"], lr=1e-3),
    "resnet18-inputs": Comparison.resnet18_inputs,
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
            for what, size, limit in CASES[name](Comparison(options, Path(folder))):
                is_close = size <= limit
                passed &= is_close
                verdict = "ok" if is_close else "FAILED"
                print(f"  {what:26} {size:8.1e}  limit {limit:.1e}  {verdict}", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
