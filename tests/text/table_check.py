"""Parquet files beside the same rows as CSV, and columns of text beside transformers' tokenizer."""

import csv
import datetime
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fixtures import PROSE, ROOT, TIMEOUT, Case, edit_json, load, make_tokenizer, write_lines
from transformers import BertTokenizer

HOUSES = {
    "size": [1234.5, -2, None, 0.25],
    "town": ["Oslo", "Zürich", None, "Oslo"],
    "sold": [True, False, False, True],
    "kind": ["house", "flat", "house", "flat"],
}
TEXTS = [
    PROSE.strip(),
    'she said, "the tide"\nand left',
    "",
    "NA",
    "12",
    "Zoë ✓ " * 30 + "six",
    "dog",
]


def write_csv(path, columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def write_parquet(path, columns, metadata=None, **options):
    encoded = {key: json.dumps(value) for key, value in (metadata or {}).items()}
    pq.write_table(pa.table(columns, metadata=encoded), path, **options)


def class_label(*names):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    return {"huggingface": {"info": {"features": features}}}


def make_bert_tokenizer(**options):
    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "the", *letters]
    words += [f"##{letter}" for letter in letters]
    return BertTokenizer(vocab={word: index for index, word in enumerate(words)}, **options)


class TableCase(Case):
    def read(self, train, python=sys.executable, **data):
        """Gives what a model would get of the data, or else the error."""
        Path("job.yaml").write_text(json.dumps({"data": {"train": train, **data}}))
        result = subprocess.run(
            [Path(os.environ["LOCKSTEP_BIN"]) / "tests/text/print_data", "job.yaml"],
            env=os.environ
            | {"LOCKSTEP_PYTHON": python, "LOCKSTEP_CACHE": f"{self.folder}/cache"}
            | {"PYTHONPATH": str(ROOT / "python"), "HOME": str(self.folder)},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        self.assertIn(result.returncode, (0, 2), result.stderr)
        self.assertNotIn("Traceback", result.stderr)
        self.progress = result.stderr
        return result.stderr if result.returncode else json.loads(result.stdout)


class Parquet(TableCase):
    def parquet(self, path="a.parquet", target="label", **keys):
        return self.read({"format": "parquet", "path": path, "target": target, **keys})

    def test_every_way_to_store_the_rows_gives_what_csv_gives(self):
        write_csv("a.csv", HOUSES)
        keys = {"target": "kind", "missing": "mean"}
        expected = self.read({"format": "csv", "path": "a.csv", **keys})
        typed = HOUSES | {
            "size": pa.array([1234.5, -2, np.nan, 0.25], pa.float32()),
            "town": pa.array(HOUSES["town"]).dictionary_encode(),
            "kind": pa.array(HOUSES["kind"], pa.large_string()),
        }
        write_parquet("plain.parquet", HOUSES)
        write_parquet("typed.parquet", typed, compression="zstd", row_group_size=3)
        index = {"__index_level_0__": [7, 5, 3, 1], "ref": [*"abcd"]}
        write_parquet("pandas.parquet", HOUSES | index, {"pandas": {"index_columns": [*index]}})
        write_parquet("part-0.parquet", {name: cells[:1] for name, cells in HOUSES.items()})
        pq.write_table(pa.table(HOUSES).slice(0, 0), "part-1.parquet")
        write_parquet("part-2.parquet", {name: HOUSES[name][1:] for name in sorted(HOUSES)})
        for path in ("plain.parquet", "typed.parquet", "pandas.parquet", "part-*.parquet"):
            with self.subTest(path):
                actual = self.parquet(path, **keys)
                self.assertEqual(actual | {"notes": []}, expected)
        self.assertIn("of Parquet", self.progress)
        Path("plain.parquet").rename("moved.parquet")
        self.assertEqual(self.parquet("moved.parquet", **keys), expected)
        self.assertEqual(self.progress, "")

    def test_floats_keep_their_bits(self):
        draw = np.random.default_rng(1)
        values = draw.integers(0, 1 << 32, 40_000, np.uint32).view(np.float32)
        values = values[np.isfinite(values)]
        halves = draw.normal(size=len(values)).astype(np.float16)
        write_parquet("a.parquet", {"x": values, "h": halves, "label": np.arange(len(values))})
        data = self.parquet()["train"]
        expected = np.stack([values, halves], axis=1)
        self.assertEqual(np.array(data["inputs"], np.float32).tobytes(), expected.tobytes())
        self.assertTrue(data["targets"] == [[row] for row in range(len(values))])

    def test_the_hubs_class_labels_keep_their_names_and_numbers(self):
        names = class_label("World", "None", "Sports", "Art")
        write_parquet("a.parquet", {"x": [1, 2, 3, 4], "label": [2, 0, -1, 1]}, names)
        self.assertIn("a.parquet: row 2 (counting from 0): column 'label' is empty", self.parquet())
        data = self.parquet(missing_target="drop")
        self.assertEqual(data["classes"], ["World", "None", "Sports", "Art"])
        self.assertEqual(data["train"]["targets"], [[2], [0], [1]])
        write_parquet("b.parquet", {"x": [5], "label": [0]}, class_label("Art", "World"))
        train = {"format": "parquet", "path": "a.parquet", "target": "label"}
        data = self.read(train | {"missing_target": "drop"}, eval={"path": "b.parquet"})
        self.assertEqual(data["eval"]["targets"], [[3]])
        self.assertIn("b.parquet: the column 'label' has other classes", self.parquet("?.parquet"))
        write_parquet("a.parquet", {"x": [1, 2], "label": [0, 4]}, names)
        self.assertIn("row 1 (counting from 0): column 'label' holds 4", self.parquet())

    def test_what_is_no_number_or_text_is_refused_by_name_unless_it_is_left_out(self):
        when = [datetime.datetime(2024, 1, day, tzinfo=datetime.UTC) for day in (1, 2)]
        others = {"tags": [[1], []], "image": [{"bytes": b"\xfe"}] * 2, "raw": [b"\xff"] * 2}
        write_parquet("a.parquet", {"x": [1, 2], **others, "when": when, "label": [0, 1]})
        for count, name in enumerate(others):
            message = self.parquet(exclude=[*others][:count])
            self.assertIn(f"a.parquet: column '{name}' holds values of the type", message)
        self.assertIn("which is a date", self.parquet(exclude=[*others]))
        self.assertEqual(self.parquet(features="x")["train"]["inputs"], [[1], [2]])

    def test_a_damaged_file_and_a_missing_library_are_named(self):
        write_parquet("a.parquet", {"x": [1, 2], "label": [0, 1]})
        write_parquet("b.parquet", {"y": [1, 2], "label": [0, 1]})
        self.assertIn("has the column 'y'", self.parquet("?.parquet"))
        venv.create("bare")
        train = {"format": "parquet", "path": "a.parquet", "target": "label"}
        self.assertIn("pip install pyarrow", self.read(train, f"{self.folder}/bare/bin/python"))
        Path("a.parquet").write_bytes(Path("a.parquet").read_bytes()[:-9])
        self.assertIn("a.parquet: pyarrow cannot read it", self.parquet())
        write_csv("a.parquet", HOUSES)
        self.assertIn("not a Parquet file", self.parquet())

    def test_a_run_trains_resumes_and_predicts(self):
        x = np.linspace(-1, 1, 40)
        write_parquet("a.parquet", {"x": x, "label": (x > 0) * 1}, class_label("low", "high"))
        train = {"format": "parquet", "path": "a.parquet", "target": "label"}
        job = {
            "data": {"train": train, "eval": {"split": 0.2}},
            "model": {"layers": [{"type": "linear", "out_features": 2}]},
            "loss": {"type": "cross_entropy"},
            "optimizer": {"type": "sgd", "lr": 1},
            "train": {"batch_size": 8, "steps": 20},
        }
        Path("job.yaml").write_text(json.dumps(job))
        self.lockstep("train", "job.yaml", "--output=run", "-n2")
        self.lockstep("train", "job.yaml", "--output=run", "--resume", "--set=train.steps=30")
        write_parquet("new.parquet", {"x": [1, -1]})
        write_csv("new.csv", {"x": [1, -1]})
        for path in ("new.parquet", "new.csv"):
            lines = self.lockstep("predict", "run", "--inputs", path).stdout.splitlines()
            self.assertEqual([row["prediction"] for row in csv.DictReader(lines)], ["high", "low"])


class TextColumn(TableCase):
    def setUp(self):
        super().setUp()
        self.columns = {"a": TEXTS, "b": TEXTS[::-1], "y": [row % 2 for row in range(len(TEXTS))]}
        write_csv("t.csv", self.columns)

    def check(self, tokenizer, text, limit, path="t.csv", **keys):
        """Compares the rows with the tokenizer's own, and gives the notes."""
        train = {"format": path.partition(".")[2], "path": path, "text": text, "target": "y"}
        data = self.read(train | keys, tokenizer="model")
        texts = [self.columns[name] for name in text]
        padding = "max_length" if keys else "longest"
        expected = dict(tokenizer(*texts, padding=padding, truncation=True, max_length=limit))
        if not np.any(expected.get("token_type_ids", 1)):
            del expected["token_type_ids"]
        self.assertEqual(data["train"], expected | {"targets": [[y] for y in self.columns["y"]]})
        cut = sum(len(ids) > limit for ids in tokenizer(*texts)["input_ids"])
        notes = "\n".join(data["notes"])
        self.assertEqual(f"{cut} of {len(TEXTS)} rows cut to {limit} tokens" in notes, cut > 0)
        return notes

    def test_ids_masks_and_types_are_those_of_transformers(self):
        make_bert_tokenizer(model_max_length=64).save_pretrained("model")
        self.check(load("model"), ["a"], 64)
        self.check(load("model"), ["a", "b"], 21, sequence_length=21)
        self.check(load("model"), ["b", "a"], 300, sequence_length=300)
        train = {"format": "csv", "path": "t.csv", "text": ["a", "b"], "target": "y"}
        self.assertIn("no room", self.read(train | {"sequence_length": 3}, tokenizer="model"))

    def test_the_tokenizer_chooses_the_sides_and_typed_formats_keep_every_space(self):
        self.columns["a"] = [f" {text}\r\n" for text in TEXTS]
        write_parquet("t.parquet", self.columns)
        write_lines("t.jsonl", *pa.table(self.columns).to_pylist())
        make_tokenizer().save_pretrained("model")
        edit_json("model/tokenizer_config.json", padding_side="left", truncation_side="left")
        tokenizer = load("model")
        tokenizer.pad_token = tokenizer.eos_token
        self.assertIn("its end token pads", self.check(tokenizer, ["a"], 512, "t.jsonl"))
        Path("model/config.json").write_text('{"pad_token_id": 3}')
        tokenizer.pad_token_id = 3
        self.check(tokenizer, ["a"], 9, "t.parquet", sequence_length=9)

    def test_a_run_keeps_its_tokenizer_and_length_to_resume_and_predict(self):
        make_bert_tokenizer().save_pretrained("model")
        write_csv("t.csv", {"a": ["x b", "c, the end", "x", "c"] * 5, "y": ["yes", "no"] * 10})
        train = {"format": "csv", "path": "t.csv", "text": "a", "target": "y"}
        layers = [
            {"type": "embedding", "num_embeddings": 58, "embedding_dim": 4},
            {"type": "flatten"},
            {"type": "linear", "out_features": 2},
        ]
        job = {
            "data": {"train": train, "eval": {"split": 0.2}, "tokenizer": "model"},
            "model": {"layers": layers},
            "loss": {"type": "cross_entropy"},
            "optimizer": {"type": "sgd", "lr": 0.1},
            "train": {"batch_size": 8, "steps": 20},
        }
        Path("job.yaml").write_text(json.dumps(job))
        self.lockstep("train", "job.yaml", "--output=run", "-n2")
        shutil.rmtree("model")
        self.lockstep("train", "run", "--resume", "--set=train.steps=40")
        write_lines("new.jsonl", {"a": "c, the end of it all"}, {"a": "x"})
        result = self.lockstep("predict", "run", "--inputs", "new.jsonl")
        rows = csv.DictReader(result.stdout.splitlines())
        self.assertEqual([row["prediction"] for row in rows], ["no", "yes"])
        self.assertIn("new.jsonl:1: 1 of 2 rows cut to 8 tokens", result.stderr)
