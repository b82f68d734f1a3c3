"""The program trains, generates and exports through a model's own tokenizer."""

import gzip
import json
import os
import random
import shutil
import sys
import venv
from pathlib import Path
from unittest import mock

import numpy as np
from fixtures import (
    CHATML,
    PROSE,
    Case,
    assistant,
    load,
    make_tokenizer,
    read_json,
    user,
    write_lines,
)
from safetensors.numpy import load_file

NO_PYTHON = "/no/such/python"
TEXT = {"format": "text", "path": "*.txt", "sequence_length": 16}
CHATS = {"format": "npy", "inputs": "chat-inputs.npy", "targets": "chat-targets.npy"}
PACKED = {"format": "chat", "path": "chats.jsonl", "sequence_length": 160, "pack": True}
TAGGED_CHATML = CHATML.replace(
    "{{ m.content }}<|end|>\n",
    "{% if m.role == 'user' %}{{ m.content }}<|end|>\n{% else %}"
    "{% generation %}{{ m.content }}<|end|>\n{% endgeneration %}{% endif %}",
)
CHAT = [user("Who?"), assistant("Zoë ✓")]


def write_job(train, steps, model=None, **data):
    job = {
        "data": {"train": train, **data},
        "model": model or {"pretrained": "model"},
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "adamw", "lr": 0.02},
        "train": {"batch_size": 4, "micro_batch_size": 2, "steps": steps},
    }
    Path("job.yaml").write_text(json.dumps(job))


def small(size):
    config = {"vocab_size": size, "hidden_size": 32, "intermediate_size": 32, "eos_token_id": 0}
    return {"type": "llama", "config": config | {"num_hidden_layers": 1, "num_attention_heads": 2}}


def weights(run):
    return Path(run, "model.safetensors").read_bytes()


class Program(Case):
    def publish(self, tokenizer):
        """Writes the folder "model", with barely trained weights for the tokenizer."""
        Path("a.txt").write_text("A" * 99)
        write_job(TEXT, 1, small(len(tokenizer)))
        self.train("seed")
        Path("a.txt").write_text(PROSE * 8)
        shutil.move("seed/huggingface", "model")
        tokenizer.save_pretrained("model")

    def train(self, run, *flags, ranks=1, **options):
        return self.lockstep("train", "job.yaml", "--output", run, f"-n{ranks}", *flags, **options)

    def generate(self, *flags):
        return self.lockstep("generate", "run", "--temperature=0", *flags).stdout

    def test_text_trains_on_the_tokenizers_ids_which_are_cached(self):
        self.publish(make_tokenizer())
        Path("b.txt").write_bytes(gzip.compress(b"short"))
        tokenizer = load("model")
        end = [tokenizer.eos_token_id]
        ids = tokenizer.encode(PROSE * 8) + end + tokenizer.encode("short") + end
        np.array(ids, "<u2").tofile("ids.bin")
        write_job(TEXT | {"format": "tokens", "path": "ids.bin"}, 12)
        self.train("expected", ranks=2, python=NO_PYTHON)

        def tokenizes(run):
            said = self.train(run, ranks=2).stderr
            self.assertTrue(weights(run) == weights("expected"))
            return "Tokenizing" in said

        Path("python").write_text(
            f'#!/bin/sh\necho $PPID >>callers\nexec "{sys.executable}" "$@"\n'
        )
        Path("python").chmod(0o755)
        write_job(TEXT, 12)
        # Without a cache, a worker that tokenized would have to call Python as well.
        Path("cache").touch()
        self.train("uncached", ranks=2, python="./python")
        self.assertEqual(len(set(Path("callers").read_text().split())), 1)
        self.assertTrue(weights("uncached") == weights("expected"))
        Path("cache").unlink()
        self.assertTrue(tokenizes("run"))
        # The cache goes by contents, not by names.
        Path("a.txt").rename("a-moved.txt")
        self.assertFalse(tokenizes("cached"))

        (entry,) = (path for path in Path("cache/prepared").iterdir() if not path.suffix)
        entry.write_bytes(entry.read_bytes()[:-2] + b"\5\0")
        self.assertTrue(tokenizes("mended"))

        # Another version of transformers may give other ids.
        Path("upgrade/transformers-99.dist-info").mkdir(parents=True)
        Path("upgrade/transformers-99.dist-info/METADATA").write_text("Version: 99\n")
        with mock.patch.dict(os.environ, PYTHONPATH="upgrade"):
            self.assertTrue(tokenizes("upgraded"))
        Path("a-moved.txt").write_text(PROSE.upper() * 8)
        self.assertIn("Tokenizing", self.train("other").stderr)

    def test_a_run_keeps_its_tokenizer_when_the_source_changes(self):
        self.publish(make_tokenizer("pieces", size=125))
        original = load("model")
        write_job(TEXT, 40)
        self.train("run")
        make_tokenizer().save_pretrained("model")
        self.lockstep("train", "run", "--resume", "-n1", "--set=train.steps=60")
        shutil.rmtree("model")
        ids = original.encode("the quick")
        self.assertEqual(load("run/huggingface").encode("the quick"), ids)
        continued = self.generate("--max-new-tokens=9", "--prompt-ids", ",".join(map(str, ids)))
        expected = original.decode(json.loads(f"[{continued}]")).removeprefix("<s> ")
        self.assertIn("the quick brown fox", expected)
        self.assertEqual(
            self.generate("--max-new-tokens=9", "--prompt", "the quick"), expected + "\n"
        )

    def test_the_export_chats_with_the_template_that_stood_in(self):
        self.publish(make_tokenizer())
        write_lines("chat.jsonl", {"messages": CHAT})
        self.assertIn("plain one", self.tokens("chat", "model", "chat.jsonl", "-o", "chat"))
        write_job(CHATS, 40)
        self.train("run", python=NO_PYTHON)
        exported = load("run/huggingface")
        ids = exported.apply_chat_template(CHAT, return_dict=False)
        self.assertEqual(ids[:-1], np.load("chat-inputs.npy")[0].tolist())
        self.assertIn(ids[-1], read_json("run/huggingface/config.json")["eos_token_id"])
        self.assertEqual(self.generate("--chat", "--prompt", "Who?"), "Zoë ✓\n")

    def test_packed_chats_train_as_the_conversations_of_transformers_one_by_one(self):
        tokenizer = make_tokenizer(template=TAGGED_CHATML)
        tokenizer.save_pretrained("tagged")
        make_tokenizer(template=CHATML).save_pretrained("plain")
        draw = random.Random(3)
        chats = [
            [turn(PROSE[draw.randrange(50) :][: draw.randint(1, 20)]) for turn in turns]
            for turns in [[user, assistant], [user, assistant] * 2] * 6
        ]
        write_lines("chats.jsonl", *({"messages": chat} for chat in chats))
        inputs, targets = np.zeros((12, 160), "i4"), np.full((12, 160), -100, "i4")
        for row, chat in enumerate(chats):
            encoded = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
            ids = encoded["input_ids"]
            inputs[row, : len(ids) - 1] = ids[:-1]
            targets[row, : len(ids) - 1] = np.where(encoded["assistant_masks"], ids, -100)[1:]
        np.save("x.npy", inputs)
        np.save("y.npy", targets)
        gpt2 = {"vocab_size": len(tokenizer), "n_embd": 18, "n_head": 2, "n_layer": 2}
        gpt2 |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}

        def step(model, train, *flags, **data):
            """One step over all the data. With SGD, the weights tell the gradient."""
            write_job(
                train, 1, model | {"config": model["config"] | {"initializer_range": 0.3}}, **data
            )
            settings = ["optimizer.type=sgd", "optimizer.lr=1", "train.batch_size=12", *flags]
            self.train("run", "--overwrite", *(f"--set={one}" for one in settings), ranks=2)
            events = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
            (loss,) = (event["loss"] for event in events if event["event"] == "step")
            return loss, load_file("run/model.safetensors")

        for model in (small(len(tokenizer)), {"type": "gpt2", "config": gpt2}):
            arrays = {"format": "npy", "inputs": "x.npy", "targets": "y.npy"}
            loss, expected = step(model, arrays, "train.micro_batch_size=1")
            for folder in ("plain", "tagged"):
                actual_loss, actual = step(model, PACKED, tokenizer=folder)
                self.assertAlmostEqual(actual_loss, loss, delta=1e-5)
                for name, values in expected.items():
                    np.testing.assert_allclose(actual[name], values, atol=1e-5, err_msg=name)

    def test_chats_are_shown_cached_learned_and_exported(self):
        self.publish(make_tokenizer())
        write_lines("chats.jsonl", {"messages": CHAT}, {"prompt": "\x1b[2J", "completion": "No"})
        write_job(PACKED, 60, eval={"path": "chats.jsonl"})
        first = self.lockstep("check", "job.yaml", "-n1")
        self.assertIn("Tokenizing", first.stderr)
        self.assertIn("no chat template, so a plain one is used", first.stdout)
        self.assertIn("packs 2 conversations into 1 row", first.stdout)
        shown = "          | assistant:\\n\n  trained | Zoë ✓</s>\n"
        self.assertTrue(first.stdout.endswith("          | Who?\\n\n" + shown), first.stdout)
        self.assertNotIn("Tokenizing", self.train("run").stderr)
        self.assertEqual(json.loads(self.lockstep("eval", "run", "--json").stdout)["accuracy"], 1)
        self.assertEqual(self.generate("--chat", "--prompt", "Who?"), "Zoë ✓\n")
        text = load("run/huggingface").apply_chat_template(CHAT, tokenize=False)
        self.assertEqual(text, "user:\nWho?\nassistant:\nZoë ✓</s>")

    def test_the_token_that_ends_an_answer_ends_generation(self):
        self.publish(make_tokenizer(template=CHATML))
        write_lines("chats.jsonl", {"messages": CHAT})
        write_job(PACKED, 40)
        self.train("run")
        self.assertEqual(self.generate("--chat", "--prompt", "Who?"), "Zoë ✓\n")
        end = load("model").convert_tokens_to_ids("<|end|>")
        self.assertIn(end, read_json("run/huggingface/config.json")["eos_token_id"])

    def test_added_tokens_train_by_the_advice_and_reach_the_export(self):
        self.publish(make_tokenizer())
        write_lines("model/generation_config.json", {"eos_token_id": 0, "top_p": 0.5})
        tokenizer = load("model")
        tokenizer.add_tokens(["<|done|>"], special_tokens=True)
        tokenizer.chat_template = CHATML.replace("<|end|>", "<|done|>")
        tokenizer.save_pretrained("mine")
        write_lines("chat.jsonl", {"messages": CHAT})
        self.tokens("chat", "mine", "chat.jsonl", "-o", "chat")
        write_job(CHATS, 40)
        advice = "if tokens were added to that, raise model.config.vocab_size to its size"
        self.assertIn(advice, self.train("run", status=2).stderr)
        self.train("run", f"--set=model.config.vocab_size={len(tokenizer)}")

        done = len(tokenizer) - 1
        self.assertEqual(load("run/huggingface").encode("<|done|>"), [done])
        settings = read_json("run/huggingface/generation_config.json")
        self.assertEqual(settings, {"eos_token_id": [0, 1, done], "top_p": 0.5})
        self.assertEqual(self.generate("--chat", "--prompt", "Who?"), "Zoë ✓\n")

    def test_a_new_model_can_take_the_tokenizer_of_another_family(self):
        # Like GPT-2's own folder, this one leaves the class and the end token to config.json.
        tokenizer = make_tokenizer()
        tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
        Path("gpt2").mkdir()
        tokenizer.backend_tokenizer.save("gpt2/tokenizer.json")
        write_lines("gpt2/config.json", {"model_type": "gpt2"})
        Path("a.txt").write_text(PROSE * 8)
        write_job(TEXT, 1, small(len(tokenizer)), tokenizer="gpt2")
        self.train("run")
        self.assertEqual(load("run/huggingface").encode(PROSE), load("gpt2").encode(PROSE))
        self.assertIn(len(tokenizer) - 1, read_json("run/huggingface/config.json")["eos_token_id"])

    def test_a_missing_library_is_named_with_its_fix(self):
        self.publish(make_tokenizer())
        venv.create("bare", symlinks=True)
        write_job(TEXT, 1)
        message = self.train("run", status=2, python="bare/bin/python").stderr
        self.assertIn("bare/bin/python -m pip install transformers jinja2", message)
        self.assertEqual(message.count("\n"), 1)
