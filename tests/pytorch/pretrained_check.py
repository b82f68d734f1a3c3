"""Published classifiers that no family implements train from a job file, and export."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from job_case import JobCase, make_job
from PIL import Image
from safetensors.torch import load_file

import lockstep

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "dull", "film", "book", "a"]
TEXTS = {"format": "csv", "path": "texts.csv", "text": "text", "target": "mood"}
PHOTOS = {"format": "image_folder", "path": "photos"}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# An interpreter that fails at any attempt to import PyTorch.
WITHOUT_TORCH = """#!/bin/sh
PYTHONPATH=$PWD/blocked exec {} "$@"
"""

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def labelled(*names):
    return {"id2label": dict(enumerate(names))}


def make_resnet(**options):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, **options))


class Pretrained(JobCase):
    def setUp(self):
        super().setUp()
        torch.manual_seed(1)  # The job draws a new head from seed 0.
        random = np.random.default_rng(0)
        self.texts = [" ".join(random.choice(WORDS[5:], 2 + n % 7)) for n in range(12)]
        with open("texts.csv", "w", newline="") as file:
            moods = ["sad", "glad", "calm"] * 4
            csv.writer(file).writerows([("text", "mood"), *zip(self.texts, moods, strict=True)])
        for number in range(8):
            path = Path("photos", ("cat", "dog")[number % 2], f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            size = (41 + number, 50 - number, 3)
            Image.fromarray(random.integers(0, 256, size, dtype=np.uint8)).save(path)

    def write_job(self, train, steps=3, **data):
        job = make_job(train, {"pretrained": "model"}, steps=steps, **data)
        Path("job.yaml").write_text(json.dumps(job))

    def train(self, *arguments, **options):
        return self.command(
            "train", "job.yaml", "-n", "2", "--output", "run", *arguments, **options
        )

    def load_export(self, auto):
        self.command("export", "run")
        model, report = auto.from_pretrained("run/huggingface", output_loading_info=True)
        self.assertFalse(any(report.values()), report)
        return model

    def assert_same(self, logits, names, rows):
        expected = torch.tensor([[row[f"probability_{name}"] for name in names] for row in rows])
        self.assertGreater(expected.std(0).max(), 1e-4, "the inputs make no difference")
        torch.testing.assert_close(logits.softmax(1), expected, atol=2e-5, rtol=0)

    def assert_export_predicts_photos(self):
        model = self.load_export(transformers.AutoModelForImageClassification)
        processor = transformers.AutoImageProcessor.from_pretrained(
            "run/huggingface", backend="pil"
        )
        rows = self.predict("run", "photos", LOCKSTEP_PYTHON="/no/such/python")
        images = [Image.open(Path("photos", row["id"])) for row in rows]
        logits = model(**processor(images, return_tensors="pt")).logits
        self.assert_same(logits, model.config.id2label.values(), rows)
        return model, processor

    def test_a_decoder_classifies_by_its_last_token_whatever_pads_the_rows(self):
        sizes = {**SMALL, "vocab_size": len(WORDS), "eos_token_id": 1, "initializer_range": 0.3}
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained("model")
        tokenizer = transformers.DistilBertTokenizer({word: i for i, word in enumerate(WORDS)})
        tokenizer.save_pretrained("model")
        self.write_job(TEXTS)
        self.train("--set", "model.type=imported")
        model = self.load_export(transformers.AutoModelForSequenceClassification)
        alone = [model(torch.tensor([tokenizer.encode(text)])).logits for text in self.texts]
        names = model.config.id2label.values()
        self.assert_same(torch.cat(alone), names, self.predict("run", "texts.csv"))

    def test_distilbert_learns_texts_and_goes_on_without_pytorch_or_its_folder(self):
        sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "initializer_range": 0.3}
        config = transformers.DistilBertConfig(vocab_size=len(WORDS), **sizes)
        transformers.DistilBertForMaskedLM(config).save_pretrained("model")
        vocabulary = {word: number for number, word in enumerate(WORDS)}
        transformers.DistilBertTokenizer(vocabulary, model_max_length=8).save_pretrained("model")
        self.write_job(TEXTS, eval={"path": "texts.csv"})
        said = self.train().stderr
        self.assertIn("Importing", said)
        self.assertIn("no weights for 'classifier', 'pre_classifier'", said)
        self.assertNotIn("Importing", self.train("--overwrite").stderr)
        shutil.rmtree("model")
        shutil.rmtree("cache")
        Path("blocked/torch").mkdir(parents=True)
        Path("blocked/torch/__init__.py").write_text("raise SystemExit('PyTorch was imported')")
        Path("python").write_text(WITHOUT_TORCH.format(sys.executable))
        Path("python").chmod(0o755)
        plain = {"LOCKSTEP_PYTHON": os.path.abspath("python")}
        self.command("train", "run", "-n", "1", "--resume", "--set", "train.steps=5", **plain)
        self.command("eval", "run", "-n", "1", **plain)
        rows = self.predict("run", "texts.csv", **plain)

        model = self.load_export(transformers.AutoModelForSequenceClassification)
        self.assertEqual(sorted(model.config.label2id), ["calm", "glad", "sad"])
        tokenizer = transformers.AutoTokenizer.from_pretrained("run/huggingface")
        batch = tokenizer(self.texts, padding=True, truncation=True, return_tensors="pt")
        self.assert_same(model(**batch).logits, model.config.id2label.values(), rows)

    def test_a_vit_gets_a_new_head_for_other_classes_and_keeps_its_processor(self):
        sizes = {"image_size": 32, "patch_size": 16, "intermediate_size": 32, **SMALL}
        config = transformers.ViTConfig(**sizes, **labelled("ant", "bee"), initializer_range=0.1)
        published = transformers.ViTForImageClassification(config)
        published.save_pretrained("model")
        transformers.ViTImageProcessor(size=32, image_mean=[0.2, 0.4, 0.6]).save_pretrained("model")
        self.write_job(PHOTOS)
        said = self.train("--set", "model.freeze=[classifier.*, vit.embeddings.*]").stderr
        self.assertIn("has other classes, so its head 'classifier' is replaced", said)
        model, processor = self.assert_export_predicts_photos()
        self.assertEqual(model.config.id2label, {0: "cat", 1: "dog"})
        self.assertEqual(list(processor.image_mean), [0.2, 0.4, 0.6])
        self.assertIn("ViT", type(processor).__name__)
        self.assertFalse(torch.equal(model.classifier.weight, published.classifier.weight))
        self.assertTrue(
            torch.equal(model.vit.embeddings.cls_token, published.vit.embeddings.cls_token)
        )
        lockstep.Run("run").load_into(published)
        torch.testing.assert_close(published.state_dict(), model.state_dict(), atol=0, rtol=0)

    def test_a_resnet_keeps_its_head_in_its_order_and_exports_the_jobs_preprocessing(self):
        published = make_resnet(**labelled("dog", "cat"))
        published.save_pretrained("model")
        transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained("model")
        self.write_job(PHOTOS | {"size": 24}, normalize={"mean": 0.3, "std": 0.2})
        self.assertNotIn("untrained", self.train("--set", "model.freeze=classifier.*").stderr)
        model, processor = self.assert_export_predicts_photos()
        self.assertEqual(model.config.id2label, {0: "dog", 1: "cat"})
        self.assertEqual(list(processor.image_std), [0.2] * 3)
        self.assertTrue(torch.equal(model.classifier[1].weight, published.classifier[1].weight))
        # Training on from the run needs no second import.
        self.command("train", "run", "-n", "1", "--output", "next", LOCKSTEP_PYTHON="/no/python")

    def test_one_of_timms_models_exports_for_timm(self):
        arguments = {"channels": (8, 8, 8, 8), "stem_width": 8}
        published = timm.create_model("test_resnet", num_classes=5, **arguments)
        published.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.9}
        timm.models.save_for_hf(published, "model", model_args=arguments, safe_serialization=True)
        self.write_job(PHOTOS)
        self.assertIn("has 5 outputs and this job has 2, so its head 'fc'", self.train().stderr)
        self.command("export", "run")
        model = timm.create_model("local-dir:run/huggingface", pretrained=True).eval()
        self.assertEqual(
            set(load_file("run/huggingface/model.safetensors")), set(model.state_dict())
        )
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        rows = self.predict("run", "photos")
        images = torch.stack([transform(Image.open(Path("photos", row["id"]))) for row in rows])
        self.assertEqual(images.shape[2:], (32, 32))
        self.assert_same(model(images), model.pretrained_cfg["label_names"], rows)

    def test_what_cannot_be_imported_rightly_is_refused(self):
        self.write_job(PHOTOS)
        make_resnet().save_pretrained("model")
        transformers.LevitImageProcessor().save_pretrained("model")
        self.assertIn("does more than resize", self.train(status=2).stderr)
        os.remove("model/preprocessor_config.json")
        config = json.loads(Path("model/config.json").read_text())
        for changes, message in [
            ({"depths": [2, 1]}, "its weights do not fit its config.json"),
            ({"model_type": "own", "auto_map": {"AutoConfig": "code.Own"}}, "runs no code"),
        ]:
            Path("model/config.json").write_text(json.dumps(config | changes))
            self.assertIn(message, self.train(status=2).stderr)
        Path("model/config.json").write_text(json.dumps(config))
        os.rename("model/model.safetensors", "model/pytorch_model.bin")
        self.assertIn("reads no pickle", self.train(status=2).stderr)
        self.assertFalse(Path("run").exists())
