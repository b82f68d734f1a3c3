"""`tokens.py text`, `encode` and `decode` beside transformers' tokenizer."""

import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

from fixtures import CHATML, PROSE, ROOT, TIMEOUT, Case, load, make_tokenizer, read_ids, user

from lockstep import text


class Text(Case):
    def test_a_long_text_has_the_ids_of_one_call(self):
        draw = random.Random(1)
        words = [*PROSE.split(), "\n", "\n\n", "  ", "</s>", "the quick brown fox"]
        prose = " ".join(draw.choices(words, k=12_000))
        for kind in ("bytes", "pieces"):
            make_tokenizer(kind).save_pretrained(kind)
            tokenizer = load(kind)
            for name, content in (("lines", prose), ("one line", prose.replace("\n", ""))):
                with (
                    self.subTest(f"{kind}, {name}"),
                    mock.patch.object(text, "PIECE_CHARACTERS", 2048),
                ):
                    Path("a.txt").write_text(content)
                    Path("b.txt").write_text("x" * 9000)
                    self.tokens("text", kind, "a.txt", "b.txt", "-o", "out.bin")
                    end = [tokenizer.eos_token_id]
                    expected = tokenizer.encode(content) + end + tokenizer.encode("x" * 9000) + end
                    self.assertTrue(read_ids("out.bin") == expected)
                    self.assertGreater(len(list(text._split(tokenizer, content))), 20)

    def test_a_windows_file_gives_the_clean_ids_and_another_encoding_is_refused(self):
        make_tokenizer().save_pretrained("model")
        Path("a.txt").write_text(PROSE * 2, "utf-8-sig", newline="\r\n")
        self.tokens("text", "model", "a.txt", "-o", "out.bin")
        self.assertEqual(read_ids("out.bin")[:-1], load("model").encode(PROSE * 2))
        for encoding, line in (("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)):
            Path("a.txt").write_text("one\n" + PROSE, encoding)
            message = self.tokens("text", "model", "a.txt", "-o", "out.bin", status=2)
            self.assertIn(f"a.txt:{line}: the line is not UTF-8", message)

    def test_the_script_encodes_and_decodes(self):
        make_tokenizer(template=CHATML).save_pretrained("model")
        command = [sys.executable, ROOT / "tools/tokens.py", "encode", "model", "--chat", "Zoë?"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        expected = load("model").apply_chat_template(
            [user("Zoë?")], add_generation_prompt=True, return_dict=False
        )
        self.assertEqual((result.stdout, result.stderr), (",".join(map(str, expected)) + "\n", ""))
        decoded = self.tokens("decode", "model", result.stdout)
        self.assertEqual(decoded, "<|start|>user\nZoë?<|end|>\n<|start|>assistant\n\n")
        self.assertIn("'999' is not one of", self.tokens("decode", "model", "1,999", status=2))

    def test_a_damaged_or_missing_tokenizer_is_named(self):
        self.assertIn("model: there is no tok", self.tokens("encode", "model", "a", status=2))
        make_tokenizer().save_pretrained("model")
        Path("model/tokenizer.json").write_text("{")
        self.assertIn("download its files again", self.tokens("encode", "model", "a", status=2))
