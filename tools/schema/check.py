"""Checks `lockstep schema` with the jsonschema package, and against the parser.

The shipped jobs and the templates must pass, and typical mistakes must fail. Then the two must
agree on the keys of every map, and on many values for each key. Those keys, their words and their
bounds are read from the parser's messages, so nothing here repeats a definition.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from judges import ABSENT, Job, Judges, Place, changed

ROOT = Path(__file__).resolve().parents[2]

BASE: Job = {
    "data": {"train": {"format": "npy", "inputs": "x", "targets": "y"}},
    "model": {"layers": [{"type": "relu"}]},
    "loss": {"type": "mse"},
    "optimizer": {"type": "sgd"},
    "train": {"batch_size": 1, "epochs": 1},
}
LAYER: Place = ("model", "layers", 0)
NONSENSE = "qqqqqqqqqqqqqqqq"  # Like no key, so that the parser lists them all.

VALUES: list[Any] = [ABSENT, None, 1, -1, 0.5, NONSENSE, [], [2], [2, 2], [0.5, 0.5, 0.5], {}]
# The schema sees only that these are well spelt, and not whether they are within bounds.
SPELLINGS = ["yes", "1e-3", "1_000", "1m 30s"]

MISTAKES: list[tuple[Place, Any]] = [
    (("optimiser",), {"type": "sgd"}),
    (("optimizer", "learning_rate"), 0.1),
    (("optimizer", "lr"), "fast"),
    (("optimizer", "lr"), None),
    (("optimizer", "betas"), [0.9, 0.99]),
    (("loss",), "cross_entropy"),
    (("loss", "type"), "CrossEntropyLoss"),
    (("train", "batch_size"), 0),
    (("train", "steps"), 10),
    (("train", "precision"), "fp16"),
    (("data", "train"), {"format": "csv", "path": "a.csv"}),
    (("data", "eval"), {"split": 10}),
    (("data", "eval"), {"path": "a.csv"}),
    (("model", "type"), "gpt2"),
    (("model",), {"type": "llama", "config": {"n_layer": 2}}),
    (("model",), {"type": "llama", "config": {"rope_type": "yarn"}}),
    (("model",), {"type": "resnet"}),
    (LAYER, {"type": "linear", "units": 3}),
    (LAYER, {"type": "conv2d", "out_channels": 1, "kernel_size": [3, 3, 3]}),
    (LAYER, {"type": "repeat", "count": 2, "layers": [{"type": "dense"}]}),
    (("schedule",), {"min_lr": 0}),
    (("checkpoint",), {"every": "10 minutes"}),
]

# What is laid over BASE, and whether the result is sound.
OVERLAYS: list[tuple[Job, bool]] = [
    ({}, True),
    ({"optimizer": {"lr": 0.1, "momentum": None}, "train": {"steps": 5}}, True),
    ({"data": {"train": {"inputs": "z"}, "eval": {"split": 0.1}}}, True),
    ({"model": {"layers": {"0": {"name": "first"}}}}, True),
    ({"model": {"layers": [{"type": "linear"}]}}, False),
    ({"optimizer": {"rl": 0.1}}, False),
    ({"train": {"batch_size": "large"}}, False),
]


def check_files(judges: Judges, lockstep: Path, scratch: Path) -> None:
    refusal = subprocess.run([lockstep, "init", NONSENSE], capture_output=True, text=True).stderr
    templates = re.findall(r"(\w+) \(", refusal)
    jobs = [path for path in (ROOT / "configs").rglob("*.yaml") if "deploy" not in path.parts]
    judges.expect(len(templates) >= 3 and len(jobs) >= 3, "found too few templates or jobs")
    for name in templates:
        command = [str(lockstep), "init", name, "--output", f"{name}.yaml"]
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
        jobs.append(scratch / f"{name}.yaml")
        # The parser sees a Hub name only once a command has turned it into a folder.
        local = f"pretrained: {ROOT / 'tests/models/fixtures/llama'}"
        jobs[-1].write_text(re.sub(r"pretrained: \S+", local, jobs[-1].read_text()))
    # A run's job.yaml has every default written out.
    command = [str(lockstep), "train", f"{templates[0]}.yaml", "-n", "1", "--output", "run"]
    subprocess.run(command, cwd=scratch, check=True, capture_output=True)
    for path in [*jobs, scratch / "run/job.yaml"]:
        judges.expect_both(True, yaml.safe_load(path.read_text()), str(path), path)


def check_examples(judges: Judges, scratch: Path) -> None:
    for place, value in MISTAKES:
        judges.expect_both(False, changed(BASE, place, value), f"{place} = {value}")
    (scratch / "base.yaml").write_text(json.dumps(BASE))
    for overlay, is_sound in OVERLAYS:
        judges.expect_both(is_sound, {"extends": "base.yaml", **overlay}, f"overlay {overlay}")
    folder = str(ROOT / "tests/models/fixtures/resnet18")
    for model in [
        {"pretrained": folder},
        {"pretrained": folder, "type": "resnet", "config": {"width": 8, "image_size": None}},
        {"type": "gpt2", "config": {"use_cache": True, "scale_attn_weights": True}},
    ]:
        judges.expect_both(True, changed(BASE, ("model",), model), f"model {model}")


def completed(judges: Judges, job: Job, place: Place) -> Job:
    """Fills in the keys that the parser misses in the map at `place`."""
    while missing := re.search(r"has no '(\w+)'|block's '(layers)'", judges.parse(job)):
        key = missing[1] or missing[2]
        value = BASE["model"]["layers"] if key == "layers" else 1
        job = changed(job, (*place, key), value)
    return job


def choices(judges: Judges, job: Job, place: Place) -> list[str]:
    """The words that either of the two takes at `place`. The parser lists only so many."""
    probe = changed(job, place, NONSENSE)
    listed = re.search("one of: (.*)|must be (.*), not", judges.parse(probe))
    assert listed, place
    words = set(re.findall(r"\w+", listed[1] or listed[2])) - {"or"}
    for error in judges.errors(probe):
        words.update(error.validator_value if error.validator == "enum" else [])
    return sorted(words - {None})


def maps(judges: Judges) -> Iterator[tuple[Job, Place]]:
    """Each kind of map that a job can have, in a job that is sound."""

    def holding(job: Job, place: Place, start: Job) -> tuple[Job, Place]:
        return completed(judges, changed(job, place, start), place), place

    place: Place
    for place in [(), ("data",), ("model",), ("train",)]:
        yield BASE, place
    for name in ["schedule", "checkpoint", "checks", "cluster"]:
        yield holding(BASE, (name,), {})
    for name in ["normalize", "normalize_targets", "augment"]:
        yield holding(BASE, ("data", name), {})
    yield holding(BASE | {"checkpoint": {}}, ("checkpoint", "best"), {})
    yield holding(BASE, ("model", "lora"), {})
    yield holding(BASE, ("data", "eval"), {"split": 0.5})
    for place in [LAYER, ("loss",), ("optimizer",), ("schedule",)]:
        for name in choices(judges, changed(BASE, place, {}), (*place, "type")):
            yield holding(BASE, place, {"type": name})
    for name in choices(judges, BASE | {"model": {}}, ("model", "type")):
        if name != "imported":  # That is no family, and has no config.
            yield holding(BASE | {"model": {"type": name}}, ("model", "config"), {})
    for name in choices(judges, BASE, ("data", "train", "format")):
        job, place = holding(BASE, ("data", "train"), {"format": name})
        yield job, place
        yield holding(job, ("data", "eval"), {})


def keys_of(judges: Judges, job: Job, place: Place) -> list[str]:
    probe = changed(job, (*place, NONSENSE), 1)
    listed = judges.parse(probe).partition("one of: ")[2].split(", ")
    parsers = [key for key in listed if key != "..."]  # It lists only so many.
    schemas = {
        key
        for error in judges.errors(probe)
        if error.validator == "additionalProperties"
        for key in error.schema["properties"]
    }
    # The parser passes over some keys of a family's config, and does not list those.
    extra = {
        key
        for key in schemas
        if f"unknown key '{key}'" in judges.parse(changed(job, (*place, key), 1))
    }
    missing = set(parsers) - schemas
    judges.expect(not missing and not extra, f"{place}: the schema lacks {missing}, adds {extra}")
    return parsers


def telling_values(judges: Judges, job: Job, place: Place) -> list[Any]:
    """The words that either of the two offers at `place`, and the numbers around each bound."""
    probe = changed(job, place, [{}])
    wanted = re.search("must be (.*), not", judges.parse(probe))
    if not wanted:
        return []
    values: list[Any] = [word for word in wanted[1].split(" or ") if word.isidentifier()]
    values = [{"true": True, "false": False}.get(word, word) for word in values]
    for bound in re.findall(r"(?:least|most|above|below) ([-\d,.e+]+)", wanted[1]):
        number = float(bound.replace(",", ""))
        values += [number - 1, number, number + 1]
    for error in judges.errors(probe):
        values += error.validator_value if error.validator == "enum" else []
    return values


def check_agreement(judges: Judges) -> None:
    tried: set[str] = set()
    for job, place in maps(judges):
        judges.expect_both(True, job, json.dumps(job))
        for key in keys_of(judges, job, place):
            at = (*place, key)
            # Every layer has a type, a name and inputs, and once is enough for those.
            if place == LAYER and key in ["type", "name", "inputs"]:
                if key in tried:
                    continue
                tried.add(key)
            for value in VALUES + telling_values(judges, job, at) + SPELLINGS:
                trial = changed(job, at, value)
                judges.compare(trial, json.dumps(trial), schema_may_pass=value in SPELLINGS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", type=Path, required=True)
    parser.add_argument("--verdicts", type=Path, required=True)
    arguments = parser.parse_args()
    schema = json.loads(subprocess.check_output([arguments.lockstep, "schema"]))
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [arguments.verdicts],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as verdicts,
    ):
        judges = Judges(schema, verdicts, Path(folder))
        check_files(judges, arguments.lockstep, Path(folder))
        check_examples(judges, Path(folder))
        check_agreement(judges)
    for failure in judges.failures[:40]:
        print(failure)
    print(f"schema: {judges.passed} checks hold, {len(judges.failures)} do not")
    return 1 if judges.failures else 0


if __name__ == "__main__":
    sys.exit(main())
