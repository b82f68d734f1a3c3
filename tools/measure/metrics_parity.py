"""Compares the metrics of Lockstep's evaluations with scikit-learn's, on 1 and on 3 ranks.

Each case's model multiplies its inputs by 1, so both sides score the same logits. Half of the cases
round them to whole numbers, which makes many ties.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sklearn
from numpy.typing import NDArray
from safetensors.numpy import save_file
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight

from runs import Settings, read_events, read_records, train

SAMPLES = 1003
TOLERANCE = 1e-12
LOSS_TOLERANCE = 1e-6  # Lockstep's loss comes from float32.


@dataclass(frozen=True)
class Case:
    name: str
    logits: NDArray[np.float32]  # [N, C], or [N, C, H, W].
    targets: NDArray[np.int64]

    @property
    def has_labels(self) -> bool:
        return len(self.targets.shape) == len(self.logits.shape)

    @property
    def metrics(self) -> list[str]:
        has_top5 = not self.has_labels and self.logits.shape[1] > 5
        return ["f1", "auc", "top5"] if has_top5 else ["f1", "auc"]


def cases() -> Iterator[Case]:
    random = np.random.default_rng(0)
    for kind, classes, pixels in (
        ("classes", 2, ()),
        ("classes", 7, ()),
        ("classes", 40, ()),
        ("classes", 6, (3, 4)),
        ("labels", 1, ()),
        ("labels", 5, ()),
        ("labels", 1, (3, 4)),
    ):
        if kind == "labels":
            targets = (random.random((SAMPLES, classes, *pixels)) < 0.3).astype(np.int64)
            hints = targets - 0.5
        else:
            shares = random.random(classes) + 0.3
            targets = random.choice(classes, (SAMPLES, *pixels), p=shares / shares.sum())
            hints = np.moveaxis(np.eye(classes)[targets], -1, 1)
            targets[random.random(targets.shape) < 0.1] = -100
        logits = (2 * hints + 1.5 * random.normal(size=hints.shape)).astype(np.float32)
        name = f"{classes} {kind}{' by pixel' if pixels else ''}"
        yield Case(name, logits, targets)
        yield Case(f"{name}, tied", logits.round(), targets)


def softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """Sums in sorted order, so that rows with the same numbers in another order stay tied."""
    powers = np.exp(logits - logits.max(1, keepdims=True))
    probabilities: NDArray[np.float64] = powers / np.sort(powers).sum(1, keepdims=True)
    return probabilities


def expected_figures(case: Case) -> Settings:
    classes = case.logits.shape[1]
    logits = np.moveaxis(case.logits, 1, -1).reshape(-1, classes).astype(np.float64)
    if case.has_labels:
        truth = np.moveaxis(case.targets, 1, -1).reshape(-1, classes).squeeze()
        scores = logits.squeeze()
        figures = {
            "f1": metrics.f1_score(truth, scores > 0, average="macro" if classes > 1 else "binary"),
            "auc": metrics.roc_auc_score(truth, scores),
        }
        if classes == 1:
            figures["confusion"] = metrics.confusion_matrix(truth, scores > 0)
        return figures
    counts = case.targets.ravel() >= 0
    truth, logits = case.targets.ravel()[counts], logits[counts]
    choices, scores = logits.argmax(1), softmax(logits)
    figures = {
        "loss": metrics.log_loss(
            truth, scores, sample_weight=compute_sample_weight("balanced", truth)
        ),
        "accuracy": metrics.accuracy_score(truth, choices),
        "f1": metrics.f1_score(truth, choices, average="macro" if classes > 2 else "binary"),
        "auc": metrics.roc_auc_score(
            truth, scores if classes > 2 else scores[:, 1], multi_class="ovr"
        ),
        "confusion": metrics.confusion_matrix(truth, choices),
    }
    if "top5" in case.metrics:
        figures["top5"] = metrics.top_k_accuracy_score(truth, scores, k=5)
    return figures


def write_job(case: Case, folder: Path) -> Path:
    classes = case.logits.shape[1]
    layer: Settings = {"type": "linear", "out_features": classes}
    identity = np.eye(classes, dtype=np.float32)
    if case.logits.ndim == 4:
        layer = {"type": "conv2d", "out_channels": classes, "kernel_size": 1}
        identity = identity[:, :, None, None]
    save_file({"0.weight": identity}, folder / "identity.safetensors")
    np.save(folder / "x.npy", case.logits)
    np.save(folder / "y.npy", case.targets)
    source = {"format": "npy", "inputs": str(folder / "x.npy"), "targets": str(folder / "y.npy")}
    balanced = {"type": "cross_entropy", "weight": "balanced"}
    job = {
        "data": {"train": source, "eval": source},
        "model": {
            "layers": [layer | {"bias": False}],
            "weights": str(folder / "identity.safetensors"),
        },
        "loss": {"type": "bce_with_logits"} if case.has_labels else balanced,
        "optimizer": {"type": "sgd", "lr": 0},
        "train": {"batch_size": 64, "steps": 1, "metrics": case.metrics},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def confusion_gap(found: Settings, expected: NDArray[np.int64]) -> float:
    """Merges the classes that Lockstep's matrix does not name."""
    named = [int(name) for name in found["classes"]]
    places = np.full(len(expected), len(named))
    places[named] = range(len(named))
    merge = np.eye(places.max() + 1, dtype=np.int64)[places]
    return float(np.abs(merge.T @ expected @ merge - found["counts"]).max())


def differences(found: Settings, expected: Settings) -> dict[str, float]:
    return {
        name: confusion_gap(found[name], value) if name == "confusion" else abs(found[name] - value)
        for name, value in expected.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev parity-metrics", description=__doc__)
    parser.add_argument("--lockstep", required=True, help=argparse.SUPPRESS)
    program = parser.parse_args().lockstep
    print(f"Differences from scikit-learn {sklearn.__version__} on {SAMPLES:,} samples")
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        for case in cases():
            job, expected = write_job(case, Path(scratch)), expected_figures(case)
            results = {}
            for ranks in (1, 3):
                train(program, job, run, ranks, {})
                results[f"train -n {ranks}"] = read_events(run / "metrics.jsonl", "eval")[-1]
            results["eval -n 3"] = read_records([program, "eval", str(run), "-n", "3", "--json"])[0]
            for command, found in results.items():
                gaps = differences(found, expected)
                passed = all(
                    gap <= (LOSS_TOLERANCE if name == "loss" else TOLERANCE)
                    for name, gap in gaps.items()
                )
                failures += not passed
                figures = "  ".join(f"{name} {gap:.0e}" for name, gap in gaps.items())
                print(f"{'ok' if passed else 'FAIL':5}{case.name:26}{command:12}{figures}")
    print(f"{failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
