"""Hub names stand for folders, through the real huggingface_hub and a Hub on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from fixtures import CHATML, PROSE, ROOT, TIMEOUT, Case, edit_json, make_tokenizer, read_json
from mock_hub import TOKEN, MockHub

from lockstep import Error, hub

NO_PYTHON = "/no/such/python"
NAME = "acme/tiny"
IDS = {"format": "tokens", "path": "ids.bin", "sequence_length": 8}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def write_job(pretrained=NAME, **data):
    job = {
        "data": {"train": IDS, **data},
        "model": {"pretrained": pretrained},
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "adamw", "lr": 0.02},
        "train": {"batch_size": 2, "steps": 2},
    }
    Path("job.yaml").write_text(json.dumps(job))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def files_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


class HubCase(Case):
    def setUp(self):
        super().setUp()
        self.hub = MockHub()
        self.addCleanup(self.hub.close)
        kept = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("HF_", "HUGGING"))
        }
        ours = {
            "HF_ENDPOINT": self.hub.url,
            "HF_HOME": f"{self.folder}/hf",
            "no_proxy": "127.0.0.1",
        }
        self.enterContext(mock.patch.dict(os.environ, kept | ours, clear=True))
        shutil.copytree(ROOT / "tests/models/fixtures/llama", "source")
        Path("source/pytorch_model.bin").write_text("not wanted")
        self.commit = self.hub.publish(NAME, "source")
        (np.arange(64, dtype="<u2") % 7).tofile("ids.bin")
        write_job()

    def train(self, *flags, job="job.yaml", **options):
        return self.lockstep("train", job, "-n1", *flags, **options).stderr

    def refusal(self, pretrained=NAME, **options):
        write_job(pretrained)
        message = self.train(status=2, **options)
        self.assertIn("job.yaml:1: ", message)
        self.assertEqual(message.count("\n"), 1, message)
        self.assertFalse(Path("runs").exists())
        return message

    def move_main(self):
        edit_json("source/config.json", rms_norm_eps=0.125)
        return self.hub.publish(NAME, "source")

    def start(self, *arguments, **variables):
        program = Path(os.environ["LOCKSTEP_BIN"]) / "launcher/lockstep"
        process = self.enterContext(
            subprocess.Popen(
                [program, *arguments],
                env=os.environ | {"LOCKSTEP_PYTHON": sys.executable} | variables,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        self.addCleanup(process.kill)
        return process


class Fetching(HubCase):
    def test_a_name_trains_as_its_folder_does_and_the_run_then_needs_nothing(self):
        tokenizer = make_tokenizer(template={"default": CHATML, "other": CHATML + "!"})
        tokenizer.save_pretrained("source")
        for file in ("merges.txt", "vocab.json", "vocab.txt", "added_tokens.json"):
            Path("source", file).write_text(json.dumps({file: 0}))
        commit = self.hub.publish(NAME, "source")
        self.assertIn(f"weights in {NAME}@{commit}", self.train())
        self.assertEqual(
            sorted(self.hub.downloads), sorted(set(files_of("source")) - {"pytorch_model.bin"})
        )
        recorded = Path("runs/job/job.yaml").read_text()
        self.assertIn(f"pretrained: {NAME}@{commit}\n", recorded)
        self.assertNotIn("snapshots", recorded)
        self.train("--set=model.pretrained=source", "--output=local", python=NO_PYTHON)
        self.assertTrue(files_of("runs/job/huggingface") == files_of("local/huggingface"))

        requests = self.hub.requests
        generate = ("--prompt-ids=1,2", "--temperature=0", "--max-new-tokens=4")
        expected = self.lockstep("generate", "local", *generate, python=NO_PYTHON).stdout
        for job in ("job.yaml", "runs/job"):
            found = self.lockstep("generate", job, *generate, python=NO_PYTHON).stdout
            self.assertEqual(found, expected)
            shutil.rmtree("hf", ignore_errors=True)  # As on another machine.
        self.lockstep("check", "runs/job", python=NO_PYTHON)
        self.lockstep("check", "runs/job", "--device-memory=8G", python=NO_PYTHON)
        self.train("--output=more", job="runs/job", python=NO_PYTHON)
        self.train("--resume", "--set=train.steps=3", job="runs/job", python=NO_PYTHON)
        self.assertEqual(self.hub.requests, requests)

        # The recorded job fetches its commit again, whatever has become of the branch.
        self.move_main()
        self.train("--overwrite", "--set=train.steps=2", job="runs/job")
        self.assertTrue(files_of("runs/job/huggingface") == files_of("local/huggingface"))

    def test_resuming_keeps_the_commit_and_a_new_run_takes_the_newest(self):
        self.train()
        newer = self.move_main()
        longer = ("--resume", "--set=train.steps=3")
        self.assertNotIn("model.pretrained", self.train(*longer, python=NO_PYTHON))
        self.assertIn(self.commit, Path("runs/job/job.yaml").read_text())
        same_config = self.hub.models[NAME][self.commit][1]
        self.hub.models[NAME]["v2"] = self.hub.models[NAME]["f" * 40] = ("f" * 40, same_config)
        message = self.train(*longer, f"--set=model.pretrained={NAME}@v2", status=2)
        self.assertIn(f"from {NAME}@{self.commit} to {NAME}@v2@{'f' * 40}", message)
        self.assertIn(newer, self.train("--overwrite"))
        self.assertIn(
            self.commit, self.train("--overwrite", f"--set=model.pretrained={NAME}@{self.commit}")
        )

    def test_machines_that_have_other_commits_do_not_train_together(self):
        def run_both(**variables):
            flags = ("train", "job.yaml", "-n1", "--nodes=2", "--overwrite", "--insecure")
            flags += (f"--coordinator=127.0.0.1:{free_port()}", "--set=cluster.join_timeout=20s")
            first = self.start(*flags, "--output=a", LOCKSTEP_HOST_NAME="a")
            second = self.start(
                *flags,
                "--output=b",
                LOCKSTEP_HOST_NAME="b",
                HF_HOME=f"{self.folder}/other",
                **variables,
            )
            said = [one.communicate(timeout=TIMEOUT)[1] for one in (first, second)]
            return {first.returncode, second.returncode}, "".join(said)

        codes, said = run_both()
        self.assertEqual(codes, {0}, said)
        Path("source/README.md").write_text("The same model.")
        newer = self.hub.publish(NAME, "source")
        codes, said = run_both(HF_HUB_OFFLINE="1")
        self.assertNotIn(0, codes, said)
        for commit in (self.commit, newer):
            self.assertIn(f"{NAME}@{commit}", said)

    def test_planning_and_a_refused_model_fetch_no_weights(self):
        self.lockstep("check", "job.yaml", "--device-memory=8G")
        edit_json("source/config.json", model_type="mamba")
        self.hub.publish(NAME, "source")
        self.assertIn("'mamba' is not implemented", self.train(status=2))
        self.assertEqual(set(self.hub.downloads), {"config.json", "generation_config.json"})

    def test_a_tokenizer_comes_by_name_from_a_mirror_and_stays_with_the_run(self):
        make_tokenizer().save_pretrained("words")
        commit = self.hub.publish("acme/words", "words")
        self.hub.is_mirror = True
        Path("a.txt").write_text(PROSE * 4)
        write_job(tokenizer="acme/words", train=IDS | {"format": "text", "path": "a.txt"})
        self.train("--set=model.config.vocab_size=300")
        self.assertIn(f"tokenizer: acme/words@{commit}\n", Path("runs/job/job.yaml").read_text())
        expected = Path("words/tokenizer.json").read_text()
        self.assertEqual(
            read_json("runs/job/data.json")["tokenizer"]["files"]["tokenizer.json"], expected
        )
        requests = self.hub.requests
        Path(f"hf/hub/models--acme--words/snapshots/{commit}/tokenizer.json").unlink()
        self.train("--output=more", job="runs/job")
        self.assertEqual(self.hub.requests, requests)
        self.assertIn(
            "has no tokenizer.json in acme/tiny",
            self.train("--overwrite", f"--set=data.tokenizer={NAME}", status=2),
        )

    def test_an_adapter_comes_by_name_and_names_its_base(self):
        self.train("--output=first", "--set=model.lora.r=3", "--set=model.lora.lora_alpha=5")
        config = read_json("first/adapter/adapter_config.json")
        self.assertEqual(
            (config["base_model_name_or_path"], config["revision"]), (NAME, self.commit)
        )
        commit = self.hub.publish("acme/tuned", shutil.copytree("first/adapter", "tuned"))
        self.assertIn(
            f"adapter in acme/tuned@{commit}", self.train("--set=model.adapter=acme/tuned")
        )
        self.train("--set=model.adapter=tuned", "--output=local")
        self.assertTrue(files_of("runs/job/adapter") == files_of("local/adapter"))
        shutil.rmtree("hf")
        self.train("--resume", "--set=train.steps=3", job="runs/job", python=NO_PYTHON)
        self.lockstep("export", "runs/job", "--output=merged", python=NO_PYTHON)
        self.assertEqual(read_json("runs/job/adapter/adapter_config.json"), config)
        message = self.train("--overwrite", "--set=model.pretrained=acme/tuned", status=2)
        self.assertIn("goes under model.adapter", message)

    def test_the_cache_serves_when_the_hub_does_not(self):
        os.environ["HF_HUB_OFFLINE"] = "1"
        self.assertIn("HF_HUB_OFFLINE is set", self.refusal())
        del os.environ["HF_HUB_OFFLINE"]
        os.environ["HF_ENDPOINT"] = nowhere = f"http://127.0.0.1:{free_port()}"
        self.assertIn(f"from {nowhere} (", self.refusal())
        os.environ["HF_ENDPOINT"] = self.hub.url
        self.lockstep("check", "job.yaml")
        self.assertEqual([file for file in self.hub.downloads if file in SHARDS], SHARDS)
        os.environ["HF_ENDPOINT"] = nowhere
        self.assertEqual(self.train().count("only the cache's files"), 1)
        os.environ["HF_HUB_OFFLINE"] = "1"
        self.assertIn(self.commit, self.train("--overwrite"))

    def test_a_download_shows_progress_and_leaves_no_partial_file_when_stopped(self):
        Path("source", SHARDS[0]).write_bytes(bytes(3_000_000))
        self.hub.publish(NAME, "source")
        self.hub.stalls_in = SHARDS[0]
        process = self.start("train", "job.yaml")
        self.assertRegex(
            process.stderr.readline(), rf"^Downloading {SHARDS[0]} of {NAME}: 0\S* of 3.00MB\n"
        )
        self.assertTrue(list(Path("hf").rglob("*.incomplete")))
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(TIMEOUT), 75)
        deadline = time.monotonic() + 30
        while list(Path("hf").rglob("*.incomplete")):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)

    def test_every_file_that_the_program_takes_for_a_tokenizer_is_fetched(self):
        source = (ROOT / "core/data/tokenizer.cc").read_text()
        taken = source.partition("kTokenizerFiles = {")[2].partition("}")[0].split('"')[1::2]
        fetched = [*hub.TOKENIZER_FILES, *hub.VOCABULARIES, f"{hub.TEMPLATES_FOLDER}/*.jinja"]
        self.assertCountEqual(fetched, taken)


class Refusals(HubCase):
    def test_a_gated_model_needs_a_token_that_has_access(self):
        self.hub.gated.add(NAME)
        self.assertRegex(
            self.refusal(), f"is gated; ask for access at {self.hub.url}/{NAME}.*HF_TOKEN"
        )
        os.environ["HF_TOKEN"] = "hf_other"
        self.assertRegex(self.refusal(), "is gated.*the account of your token")
        os.environ["HF_TOKEN"] = TOKEN
        self.train()
        self.assertNotIn(TOKEN.encode(), b"".join(files_of("runs").values()))

    def test_what_the_hub_lacks_is_named(self):
        self.assertRegex(self.refusal("acme/tinny"), "not a folder.*has no model acme/tinny")
        self.assertIn("has no revision v9", self.refusal(f"{NAME}@v9"))
        Path("source", SHARDS[1]).unlink()
        self.hub.publish(NAME, "source")
        self.assertIn(f"has no {SHARDS[1]}", self.refusal())
        Path("source/model.safetensors.index.json").unlink()
        self.hub.publish(NAME, "source")
        self.assertRegex(self.refusal(), "has no model.safetensors.*no other format")
        self.hub.is_mirror = True
        self.assertIn("has no config.json in acme/tinny", self.refusal("acme/tinny"))

    def test_a_cache_that_may_lack_the_chat_template_does_not_serve(self):
        make_tokenizer(template=CHATML).save_pretrained("source")
        commit = self.hub.publish(NAME, "source")
        self.lockstep("check", "job.yaml")
        Path(f"hf/hub/models--acme--tiny/snapshots/{commit}/chat_template.jinja").unlink()
        os.environ["HF_HUB_OFFLINE"] = "1"
        self.assertRegex(self.refusal(), "has a chat template: .*has no chat_template.jinja")
        # A model that is known to have none serves, even if it was a mirror that said so.
        Path("source/chat_template.jinja").unlink()
        self.hub.publish(NAME, "source")
        for self.hub.is_mirror in (False, True):
            shutil.rmtree("hf")
            for offline in "01":
                os.environ["HF_HUB_OFFLINE"] = offline
                self.lockstep("check", "job.yaml")

    def test_no_secret_is_printed(self):
        os.environ["HF_TOKEN"] = "hf_se\x0bcret"
        self.assertRegex(self.refusal(), "^(?!.*cret).*token has a control character")
        del os.environ["HF_TOKEN"]
        for address, part in (
            (self.hub.url.replace("//", "//me:se@cret@"), f"{self.hub.url} has no model"),
            (f"http://me:secret@127.0.0.1:{free_port()}", "from http://127.0.0.1:"),
            (self.hub.url.replace("//", "//me:secret/@"), "percent-encode"),
        ):
            os.environ["HF_ENDPOINT"] = address
            message = self.refusal("acme/tinny")
            self.assertIn(part, message)
            self.assertNotIn("cret", message)

    def test_a_dropped_connection_is_explained(self):
        self.hub.drops_listings = True
        self.assertIn("cannot get additional_chat_templates", self.refusal())

    def test_an_old_library_is_named(self):
        oldest = ".".join(map(str, hub.OLDEST_LIBRARY))
        self.assertIn(f"huggingface_hub>={oldest},", (ROOT / "pyproject.toml").read_text())
        with (
            mock.patch("huggingface_hub.__version__", "0.36.0"),
            self.assertRaisesRegex(Error, f"0.36.0, but {oldest} or later.*--upgrade"),
        ):
            hub.fetch(NAME, "", "settings", "hf")

    def test_a_cache_that_cannot_be_written_is_named(self):
        os.environ["HF_HUB_CACHE"] = "ids.bin"
        self.assertIn("set HF_HUB_CACHE", self.refusal())

    def test_a_path_never_reaches_the_hub(self):
        shutil.copytree("source", "acme/tin")
        self.assertRegex(self.refusal(), rf"did you mean acme/tin\?.*write {NAME}@main")
        self.assertIn("/tiny is not a folder", self.refusal("./tiny"))
        self.assertIn("takes no address", self.refusal(f"{self.hub.url}/{NAME}"))
        shutil.move("acme/tin", NAME)
        write_job()
        self.assertIn(f"weights in {self.folder}/{NAME}", self.train(python=NO_PYTHON))
        # The run remembers that it was a folder.
        shutil.rmtree("acme")
        self.assertIn("is not a folder", self.train("--resume", status=2))
        self.assertEqual(self.hub.requests, 0)
        Path("acme").mkdir()
        self.assertIn(self.commit, self.train("--overwrite", f"--set=model.pretrained={NAME}@main"))

    def test_a_name_without_python_says_both(self):
        self.assertRegex(self.refusal(python=NO_PYTHON), r"not a folder.*need Python.*\[text\]")
