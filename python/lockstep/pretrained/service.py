"""Answers the program's calls about a pretrained model that goes through the importer.

A model's import record, which a run keeps as import.json, has these keys:

    library       transformers or timm
    label_names   the names of the outputs, by which the data numbers its classes
    channels, image_size, processor, images
                  what the published model says of its images; `images` is in timm's form
    task          what the data asked of the model; see task.py
    config        the config.json of the model as it was imported
    head, drawn   the number of outputs before and after, and the modules with new weights
    notes, untrained
                  what to tell the user; the second is there only if some weights are new
    source        where the model came from, which the program adds
"""

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lockstep
from lockstep.errors import Error, needing
from lockstep.pretrained.task import Task
from lockstep.service import answer_calls


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    """The libraries raise nothing narrower than Exception."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:500]
        raise Error(failure.format(f"{type(error).__name__}: {cause}")) from None


def _library(name: str) -> Any:
    with needing(f"torch safetensors {name}", extra="pretrained"):
        return importlib.import_module(f"lockstep.pretrained.with_{name}")


def _describe_new_weights(record: dict[str, Any]) -> str:
    had, has = record["head"]["had"], record["head"]["has"]
    modules = ", ".join(f"'{name}'" for name in record["drawn"])
    if had == 0 or record["head"]["is_kept"]:
        return f"the pretrained model has no weights for {modules}, so they start untrained"
    differ = f"has {had:,} outputs and this job has {has:,}" if had != has else "has other classes"
    return f"the pretrained model {differ}, so its head {modules} is replaced by an untrained one"


class Service:
    def use_program(self, path: str) -> None:
        """from_torch then has its graph checked by the program that is calling."""
        os.environ["LOCKSTEP_PROGRAM"] = path

    def identify_code(self) -> str:
        """Gives a hash of this package and of the versions of the libraries that make a graph."""
        digest = hashlib.sha256()
        for module in sorted(Path(lockstep.__file__).parent.rglob("*.py")):
            digest.update(module.read_bytes())
        for name in ("timm", "torch", "transformers"):
            versions = [found.version for found in importlib.metadata.distributions(name=name)]
            digest.update(repr(versions).encode())
        return digest.hexdigest()

    def describe(self, folder: str) -> dict[str, Any]:
        """Gives the start of the import record: what the data is read by."""
        with _explaining("its settings cannot be read ({}); download it again"):
            config = json.loads(Path(folder, "config.json").read_bytes())
            is_timm = isinstance(config.get("architecture"), str)
            return dict(_library("timm" if is_timm else "transformers").describe(Path(folder)))

    def import_model(
        self, folder: str, published: dict[str, Any], task: dict[str, Any], seed: int, target: str
    ) -> None:
        """Writes the folder `graph` and the file import.json in `target`."""
        wanted = Task(**task)
        if not any(Path(folder).glob("model.safetensors*")):
            raise Error(
                "it has no model.safetensors, and Lockstep reads no pickle; "
                "load the model in PyTorch, and save it as safetensors"
            )
        library = _library(published["library"])
        import torch

        torch.manual_seed(seed)
        record = {**published, "task": task}
        with _explaining(f"{published['library']} cannot load it ({{}})"):
            model = library.load(Path(folder), wanted, record)
        examples = library.make_examples(model, wanted)
        key = "size" if wanted.has_images else "sequence_length"
        failure = f"it does not take inputs of {wanted.shape} ({{}}); change data.train.{key}"
        with _explaining(failure), torch.no_grad():
            model.eval()(**examples) if isinstance(examples, dict) else model.eval()(*examples)
        lockstep.from_torch(model.train(), examples, Path(target, "graph"))
        record["label_names"] = wanted.class_names
        if record["drawn"]:
            record["untrained"] = _describe_new_weights(record)
        Path(target, "import.json").write_text(json.dumps(record))

    def export_model(
        self, record: dict[str, Any], weights: str, images: dict[str, Any] | None, target: str
    ) -> list[str]:
        """Has the model's library save a state_dict file in `target`. Gives warnings."""
        library = _library(record["library"])
        from safetensors.torch import load_file

        with _explaining(f"{record['library']} cannot save the model ({{}})"):
            return list(library.save(record, load_file(weights), images, Path(target)))


def serve(descriptor: int) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # The program has fetched all that is needed.
    answer_calls(Service(), descriptor)
