"""Asks the parser and the jsonschema package about the same job, and keeps their disagreements."""

import copy
import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema  # type: ignore[import-untyped]

type Job = dict[str, Any]
type Place = tuple[str | int, ...]

ABSENT = object()

# The parser's refusals that an editor need not foresee: they take other files, the plugins that
# come with the program, or a rule that a key's definition does not hold.
BEYOND_THE_SCHEMA = re.compile(
    "No such file|is not a folder|cannot load the plugin|unknown device 'cuda'"
    "|unknown communicator '(mpi|nccl|nccl_no_p2p)'"
    "|must be 1 for grey|both are read alike|set both 'image_mean'|may hold only ASCII"
    "|is for a file with no header|or one punctuation mark"
)


def changed(job: Job, place: Place, value: Any) -> Job:
    """A copy with that value, or with none there if it is ABSENT."""
    result = copy.deepcopy(job)
    parent: Any = result
    for step in place[:-1]:
        parent = parent[step]
    if value is ABSENT:
        parent.pop(place[-1], None)
    else:
        parent[place[-1]] = copy.deepcopy(value)
    return result


class Judges:
    def __init__(self, schema: Job, verdicts: subprocess.Popen[str], scratch: Path) -> None:
        jsonschema.Draft7Validator.check_schema(schema)
        self._validator = jsonschema.Draft7Validator(schema)
        self._verdicts = verdicts
        self._scratch = scratch
        self.passed = 0
        self.failures: list[str] = []

    def parse_file(self, path: Path) -> str:
        """Gives "ok", or the parser's message."""
        assert self._verdicts.stdin and self._verdicts.stdout
        print(path, file=self._verdicts.stdin, flush=True)
        verdict: str = self._verdicts.stdout.readline().strip()
        if not verdict:
            raise SystemExit(f"the parser died on {path.read_text()}")
        return verdict

    def parse(self, job: Job) -> str:
        path = self._scratch / "trial.yaml"
        path.unlink(missing_ok=True)  # Some file systems flush a file that is written over.
        path.write_text(json.dumps(job))
        return self.parse_file(path)

    def errors(self, job: Job) -> Iterator[Any]:
        yield from self._validator.iter_errors(job)

    def expect(self, holds: bool, complaint: str) -> None:
        if holds:
            self.passed += 1
        else:
            self.failures.append(complaint)

    def expect_both(self, accept: bool, job: Job, title: str, path: Path | None = None) -> None:
        verdict = self.parse_file(path) if path else self.parse(job)
        error = next(self.errors(job), None)
        self.expect((verdict == "ok") == accept, f"{title}: the parser says {verdict}")
        self.expect(
            (error is None) == accept, f"{title}: the schema says {error and error.message or 'ok'}"
        )

    def compare(self, job: Job, title: str, *, schema_may_pass: bool = False) -> None:
        verdict = self.parse(job)
        if verdict != "ok" and (schema_may_pass or BEYOND_THE_SCHEMA.search(verdict)):
            return
        error = next(self.errors(job), None)
        self.expect(
            (verdict == "ok") == (error is None),
            f"{title}: the parser says {verdict}; the schema, {error and error.message or 'ok'}",
        )
