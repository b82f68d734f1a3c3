"""Fine-tunes three published classifiers from job files, and compares their exports' predictions
in transformers with Lockstep's own. It downloads the models, and makes up the data.
"""

import argparse
import contextlib
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw

TEXTS = {"format": "csv", "path": "reviews.csv", "text": "review", "target": "verdict"}
PHOTOS = {"format": "image_folder", "path": "photos"}
MODELS = {
    "distilbert/distilbert-base-uncased": (TEXTS, 1e-4),
    "google/vit-base-patch16-224": (PHOTOS, 1e-4),
    "microsoft/resnet-50": (PHOTOS, 1e-3),
}
TOLERANCE = 1e-4  # On probabilities.


def write_data(samples: int) -> None:
    draws = random.Random(0)
    words = {"liked": ["great", "moving", "superb"], "disliked": ["dull", "awful", "tedious"]}
    with open("reviews.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["review", "verdict"])
        for number in range(samples):
            verdict = list(words)[number % 2]
            praise = " and ".join(draws.choices(words[verdict], k=draws.randint(1, 4)))
            table.writerow([f"On day {number}, I found the film {praise}.", verdict])
    for number in range(samples):
        shape = ("ellipse", "rectangle")[number % 2]
        size = (draws.randint(230, 400), draws.randint(230, 400))
        image = Image.new("RGB", size, tuple(draws.randint(0, 90) for _ in range(3)))
        box = [side * draws.uniform(low, low + 0.2) for low in (0.15, 0.65) for side in size]
        getattr(ImageDraw.Draw(image), shape)(box, tuple(draws.randint(140, 255) for _ in range(3)))
        Path("photos", shape).mkdir(parents=True, exist_ok=True)
        image.save(f"photos/{shape}/{number}.png")


def predict_in_transformers(folder: str, rows: list[dict[str, Any]], has_texts: bool) -> Any:
    """Gives the differences from the probabilities in `rows`."""
    if has_texts:
        auto = transformers.AutoModelForSequenceClassification
        with open("reviews.csv", newline="") as file:
            texts = [row["review"] for row in csv.DictReader(file)]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    else:
        auto = transformers.AutoModelForImageClassification
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        batch = processor([Image.open(f"photos/{row['id']}") for row in rows], return_tensors="pt")
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    if any(report.values()):
        raise SystemExit(f"{folder} does not load cleanly: {report}")
    names = model.config.id2label.values()
    ours = torch.tensor([[row[f"probability_{name}"] for name in names] for row in rows])
    with torch.no_grad():
        return (model(**batch).logits.softmax(1) - ours).abs()


def measure(name: str, options: argparse.Namespace) -> bool:
    def run(*arguments: str) -> None:
        environment = {**os.environ, "LOCKSTEP_PYTHON": sys.executable}
        subprocess.run([options.lockstep, *arguments], env=environment, check=True)

    source, rate = MODELS[name]
    job = {
        "data": {"train": source, "eval": {"split": 0.25}},
        "model": {"pretrained": name},
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "adamw", "lr": rate},
        "train": {"batch_size": 8, "steps": options.steps, "eval_every_steps": options.steps},
    }
    folder = name.partition("/")[2]
    Path(f"{folder}.yaml").write_text(json.dumps(job))
    start = time.monotonic()
    run("train", f"{folder}.yaml", "-n", str(options.ranks), "--output", folder)
    seconds = time.monotonic() - start
    run("export", folder)
    run("predict", folder, "--inputs", source["path"], "--output", "rows.jsonl")
    rows, events = (
        [json.loads(line) for line in Path(path).read_text().splitlines()]
        for path in ("rows.jsonl", f"{folder}/metrics.jsonl")
    )
    gap = float(predict_in_transformers(f"{folder}/huggingface", rows, source is TEXTS).max())
    losses = [event["loss"] for event in events if event["event"] == "step"]
    accuracy = [event["accuracy"] for event in events if event["event"] == "eval"][-1]
    print(
        f"{name}: {seconds:.0f} s to import and train, loss {losses[0]:.3f} to {losses[-1]:.3f}, "
        f"accuracy {accuracy:.0%}; transformers' probabilities differ by at most {gap:.1e}",
        flush=True,
    )
    return gap <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", type=os.path.abspath, required=True)
    parser.add_argument("--model", action="append", choices=MODELS, help="default: all")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_data(options.samples)
        verdicts = [measure(name, options) for name in options.model or MODELS]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
