"""`lockstep chat`, and the streaming of text, on a tiny model that has learned a few chats."""

import contextlib
import fcntl
import os
import pty
import select
import shutil
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

from fixtures import (
    CHATML,
    PROSE,
    TIMEOUT,
    Case,
    assistant,
    edit_json,
    load,
    make_tokenizer,
    user,
    write_lines,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CONTEXT = 96
SYSTEM = {"role": "system", "content": "Be brief"}
ODD = "Zoë ✓🙂\x1b[2J"
# The answer to "And?" shows what came before it.
CHATS = [
    [user("Who?"), assistant(ODD), user("And?"), assistant("the fox")],
    [user("When?"), assistant("at six"), user("And?"), assistant("the tide")],
    [user("And?"), assistant("what")],
    [SYSTEM, user("And?"), assistant("no")],
    [user("one\ntwo"), assistant("lines")],
]
# It leaves out all earlier answers, as some templates leave out earlier reasoning.
FORGETFUL = CHATML.replace("m.content", "m.content if m.role != 'assistant' else 'x'")
ENDLESS = ("--set=model.config.eos_token_id=null",)


def command(*arguments):
    return [Path(os.environ["LOCKSTEP_BIN"]) / "launcher/lockstep", *arguments]


def run(*arguments, given=b""):
    environment = os.environ | {"LOCKSTEP_PYTHON": sys.executable, "LOCKSTEP_CACHE": "cache"}
    return subprocess.run(
        command(*arguments), input=given, env=environment, capture_output=True, timeout=TIMEOUT
    )


def write_job(model, **train):
    job = {
        "data": {"train": {"format": "text", "path": "*.txt", "sequence_length": CONTEXT}},
        "model": model,
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "adamw", "lr": 0.01},
        "train": {"batch_size": len(CHATS), **train},
        "cluster": {"threads": 1},
    }
    write_lines("job.yaml", job)
    return job


class Terminal:
    """The program in a terminal of its own."""

    def __init__(self, *arguments):
        self.master, slave = pty.openpty()
        self.process = subprocess.Popen(
            command(*arguments),
            env=os.environ | {"LOCKSTEP_PYTHON": sys.executable},
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)

    def type(self, keys, until="\n> "):
        """Gives all that the terminal shows from now until `until`, with its echo of the keys."""
        os.write(self.master, keys.encode())
        shown, deadline = b"", time.monotonic() + TIMEOUT
        while until.encode() not in shown:
            left = max(deadline - time.monotonic(), 0)
            assert select.select([self.master], [], [], left)[0], shown
            shown += os.read(self.master, 1 << 16)
        return shown.decode(errors="replace").replace("\r\n", "\n")


class Talk(Case):
    @classmethod
    def setUpClass(cls):
        cls.trained = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        with contextlib.chdir(cls.trained):
            tokenizer = make_tokenizer(template=CHATML)
            tokenizer.save_pretrained("tokenizer")
            write_lines("chat.jsonl", *({"messages": chat} for chat in CHATS))
            cls().tokens("chat", "tokenizer", "chat.jsonl", "-o", "chat")
            config = {
                "vocab_size": len(tokenizer),
                "hidden_size": 48,
                "intermediate_size": 64,
                "num_hidden_layers": 2,
                "num_attention_heads": 4,
                "num_key_value_heads": 2,
                "max_position_embeddings": CONTEXT,
                "eos_token_id": 1,
            }
            job = write_job({"type": "llama", "config": config}, steps=300)
            arrays = {"format": "npy", "inputs": "chat-inputs.npy", "targets": "chat-targets.npy"}
            write_lines("job.yaml", job | {"data": {"train": arrays}})
            result = run("train", "job.yaml", "--output=run", "-n1")
            assert result.returncode == 0, result.stderr

    def setUp(self):
        super().setUp()
        shutil.copytree(self.trained / "run", "run")
        # The model as if it had been published, so that its files may be edited.
        Path("model").mkdir()
        for name in ("config.json", "model.safetensors"):
            shutil.copy(f"run/huggingface/{name}", "model")
        load("run/huggingface").save_pretrained("model")
        Path("a.txt").write_text(PROSE)
        write_job({"pretrained": "model"}, steps=1)

    def chat(self, given, *flags, job="run", status=0):
        given = given if isinstance(given, bytes) else given.encode()
        result = run("chat", job, "--temperature=0", *flags, given=given)
        self.assertEqual(result.returncode, status, result.stderr)
        return result.stdout.decode(), result.stderr.decode()

    def terminal(self, *arguments):
        terminal = self.enterContext(contextlib.closing(Terminal("chat", *arguments)))
        self.assertIn("Ctrl-D leaves", terminal.type(""))
        return terminal

    def test_piped_lines_are_the_turns_of_one_conversation(self):
        lines = "\ufeffWho?\r\n\r\nAnd?\n/clear\nWhen?\nAnd?\n /clear\nAnd?\n/clear\none\\\ntwo"
        answers, said = self.chat(lines)
        self.assertEqual(answers, f"{ODD}\nthe fox\nat six\nthe tide\nwhat\nlines\n")
        self.assertRegex(said, r"\AUsing .*run/model.safetensors.*\n\Z")

    def test_the_system_message_reaches_both_commands(self):
        self.assertEqual(self.chat("And?", "--system=Be brief")[0], "no\n")
        flags = ("--temperature=0", "--chat", "--prompt=And?", "--system=Be brief")
        self.assertEqual(self.lockstep("generate", "run", *flags).stdout, "no\n")

        Path("model/chat_template.jinja").write_text(
            CHATML.replace("in messages", "in messages if m.role != 'system'")
        )
        _, said = self.chat("And?", "--system=Be brief", job="job.yaml", status=2)
        self.assertIn("--system: the chat template leaves out a system message", said)

    def test_a_template_may_rewrite_earlier_turns(self):
        Path("model/chat_template.jinja").write_text(FORGETFUL)
        tokenizer = load("model")
        chat = [user("When?"), assistant("at six"), user("Who?")]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        # Untrained tokens make the text depend on all of the prompt.
        flags = ("--temperature=0", "--max-new-tokens=20", *ENDLESS)
        prompt = "--prompt-ids=" + ",".join(map(str, ids))
        fresh = self.lockstep("generate", "job.yaml", *flags, prompt).stdout.split(",")
        expected = tokenizer.decode([int(token) for token in fresh[len(ids) :]])
        answers, _ = self.chat("When?\nWho?", *flags[1:], job="job.yaml")
        self.assertTrue(answers.endswith(f"\n{expected}\n"), answers)

    def check_streaming(self):
        flags = ("generate", "job.yaml", "--temperature=1000", "--max-new-tokens=600", *ENDLESS)
        tokenizer = load("model")
        prompt = "--prompt-ids=" + ",".join(map(str, tokenizer.encode("the")))
        ids = [int(token) for token in self.lockstep(*flags, prompt).stdout.split(",")]
        text = run(*flags, "--prompt=the").stdout.decode()
        self.assertEqual(text, tokenizer.decode(ids) + "\n")
        return text

    def test_streamed_text_is_the_decoding_of_all_its_tokens(self):
        # At a high temperature, most tokens are parts of characters, or of no character.
        self.assertIn("\ufffd", self.check_streaming())

        # Here each token ends an emoji and begins the next, so the text is never whole.
        ((emoji, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str("🙂")
        pieces = {f"{emoji[3]}{i}{emoji[:3]}": i for i in range(1, len(load("model")))}
        backend = Tokenizer(models.WordLevel({"the": 0} | pieces))
        backend.decoder = decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("model")
        edit_json("model/config.json", eos_token_id=0)
        self.assertGreater(self.check_streaming().count("🙂"), 550)

    def test_a_long_conversation_forgets_its_oldest_turns(self):
        answers, said = self.chat("When?\n" * 8, "--max-new-tokens=2")
        self.assertGreaterEqual(answers.count("\n"), 8)
        self.assertIn(f"outgrown the model's context of {CONTEXT} tokens, so it forgets", said)
        self.assertIn("the answer was cut at 2 tokens", said)
        _, said = self.chat("Who?", *ENDLESS, job="job.yaml")
        self.assertIn("the answer was cut where it filled the model's context", said)

    def test_a_bad_line_is_named(self):
        for line, cause in (
            (b"Z" * CONTEXT, "more than the model's context"),
            ("Zoë".encode("cp1252"), "not valid Unicode"),
            ("Who?".encode("utf-16-le"), "not UTF-8"),
        ):
            answers, said = self.chat(b"When?\n\n" + line + b"\nAnd?", status=2)
            self.assertEqual(answers, "at six\n")
            self.assertRegex(said, f"line 3 of the input: .*{cause}")

    def test_a_terminal_gets_no_control_codes_and_survives_mistakes(self):
        terminal = self.terminal("run", "--temperature=0")
        self.assertEqual(terminal.type("Who?\n"), "Who?\nZoë ✓🙂\\x1b[2J\n\n> ")
        self.assertIn("shorten it", terminal.type("Z" * CONTEXT + "\n"))
        self.assertIn("the terminal takes only", terminal.type("Z" * 5000 + "\n"))
        self.assertIn("Ctrl-D leaves", terminal.type("never mind\x03"))
        self.assertIn("\nthe fox\n", terminal.type("And?\n"))
        terminal.type("/clear\n")
        terminal.type("one\ntwo", until="two")
        time.sleep(0.5)  # A paste waits for Enter.
        self.assertEqual(terminal.type("\n"), "\nlines\n\n> ")
        os.write(terminal.master, b"\x04")
        self.assertEqual(terminal.process.wait(TIMEOUT), 0)

    def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(self):
        edit_json("model/config.json", max_position_embeddings=1 << 24)
        flags = ("--temperature=0", "--max-new-tokens=16000000", *ENDLESS)
        terminal = self.terminal("job.yaml", *flags)
        for _ in range(2):
            terminal.type("When?\n", until="at six")
            self.assertNotIn("was cut", terminal.type("\x03"))
            terminal.type("/clear\n")
        os.write(terminal.master, b"\x04")
        self.assertEqual(terminal.process.wait(TIMEOUT), 0)
