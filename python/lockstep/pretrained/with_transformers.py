"""transformers' models for sequence and image classification."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from lockstep.errors import Error, needing
from lockstep.pretrained.task import Task

FROM_FOLDER = {"local_files_only": True, "trust_remote_code": False}
PROCESSOR = "preprocessor_config.json"
KINDS = {
    True: (transformers.AutoModelForImageClassification, "images"),
    False: (transformers.AutoModelForSequenceClassification, "texts"),
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _read_config(folder: Path) -> Any:
    stated = json.loads((folder / "config.json").read_bytes())
    if stated.get("model_type") not in transformers.CONFIG_MAPPING:
        raise Error(
            f"transformers {transformers.__version__} has no model_type "
            f"{stated.get('model_type')!r}, and Lockstep runs no code from a model's folder; "
            "upgrade transformers, or load the model yourself and use lockstep.from_torch"
        )
    if stated.get("quantization_config"):
        raise Error("its weights are quantized; choose the model that they were made from")
    return transformers.AutoConfig.from_pretrained(folder, **FROM_FOLDER)


def _labels_of(config: Any) -> list[str]:
    """transformers makes up names for a model that has none."""
    names = [str(config.id2label.get(number, number)) for number in range(config.num_labels)]
    return [] if names[:1] == ["LABEL_0"] else names


def _load_processor(folder: Path) -> Any:
    with needing("pillow torchvision", extra="pretrained"):
        return transformers.AutoImageProcessor.from_pretrained(folder, **FROM_FOLDER)


def describe(folder: Path) -> dict[str, Any]:
    config = _read_config(folder)
    published = {"library": "transformers", "label_names": _labels_of(config)}
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return published
    vision = getattr(config, "vision_config", config)
    described: dict[str, Any] = {**published, "channels": getattr(vision, "num_channels", 3)}
    if size := getattr(vision, "image_size", None):
        described["image_size"] = [size, size] if isinstance(size, int) else list(size)
    if (folder / PROCESSOR).exists():
        processor = _load_processor(folder)
        from lockstep.pretrained.images import settings_of

        described["processor"] = settings_of(processor)
    return described


def _check_processor(folder: Path, record: dict[str, Any]) -> list[str]:
    """Gives notes."""
    if "images" not in record:
        return [
            f"the pretrained model has no {PROCESSOR}, so only the job says how to scale images"
        ]
    from lockstep.pretrained.images import reads_alike

    processor = _load_processor(folder)
    images = {**record["images"]}
    images["input_size"] = [record["channels"], *images["input_size"][1:]]
    if reads_alike(processor, images):
        return []
    raise Error(
        f"its {type(processor).__name__} does more than resize, crop and normalize, which is not "
        f"implemented; remove {PROCESSOR} from a copy of the folder, and set the images' size and "
        "data.normalize in the job"
    )


def _find_head(auto: Any, config: Any) -> set[str]:
    """Gives the names of the tensors whose shapes follow the number of labels."""

    def shapes(labels: int) -> dict[str, Any]:
        changed = type(config).from_dict(config.to_dict())
        changed.num_labels = labels
        with torch.device("meta"):
            return {k: v.shape for k, v in auto.from_config(changed).state_dict().items()}

    fewer, more = shapes(2), shapes(3)
    return {name for name in fewer if fewer[name] != more[name]}


def _load(auto: Any, folder: Path, config: Any) -> tuple[Any, set[str]]:
    """Also gives the names of the tensors that the folder had no weights for."""
    model, report = auto.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **FROM_FOLDER,
    )
    drawn = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    # A model that was trained on masked inputs has no pooler.
    body = model.base_model_prefix + "."
    if lacking := sorted(n for n in drawn if n.startswith(body) and ".pooler." not in n):
        raise Error(
            f"its weights do not fit its config.json ({lacking[0]} and {len(lacking) - 1} more are "
            "missing or have other shapes); download it again"
        )
    return model, drawn


def _mark_padding(model: Any) -> None:
    """A decoder's classifier finds the last token by its config's pad id, which the data's padding
    need not have. The padding gets that id from the mask."""
    config = model.config.get_text_config()
    if config.pad_token_id is None:
        config.pad_token_id = _end_id(config)

    def pad(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ids, mask = kwargs["input_ids"], kwargs.get("attention_mask")
        ids = ids if mask is None else ids.masked_fill(mask == 0, config.pad_token_id)
        return args, kwargs | {"input_ids": ids}

    model.register_forward_pre_hook(pad, with_kwargs=True)


def load(folder: Path, task: Task, record: dict[str, Any]) -> Any:
    """Gives the model for `task`, and completes the import `record`."""
    auto, kind = KINDS[task.has_images]
    config = _read_config(folder)
    if type(config) not in auto._model_mapping:
        raise Error(
            f"transformers has no {config.model_type} model that classifies {kind}; "
            "choose another model, or build one in Python and use lockstep.from_torch"
        )
    record["notes"] = _check_processor(folder, record) if task.has_images else []
    config.num_labels = config.num_labels or 2
    head_names = _find_head(auto, config)
    model, drawn = _load(auto, folder, config)
    outputs = 0 if head_names & drawn else config.num_labels
    head = task.choose_head(outputs, _labels_of(config))
    config = model.config
    if not head.is_kept:
        weights = {k: v for k, v in model.state_dict().items() if k not in head_names}
        config.id2label = {number: f"LABEL_{number}" for number in range(head.outputs)}
        model = auto.from_config(config, dtype=torch.float32)
        model.load_state_dict(weights, strict=False)
        drawn |= head_names
    if head.names and not (head.is_kept and _labels_of(config) and head.names[0] == "0"):
        config.id2label = dict(enumerate(head.names))
    config.label2id = {name: number for number, name in config.id2label.items()}
    config.problem_type = task.problem_type
    config.architectures = [type(model).__name__]
    if hasattr(model, "score"):
        _mark_padding(model)
    record["config"] = json.loads(config.to_json_string(use_diff=False))
    record["config"].pop("_name_or_path", None)
    record["head"] = {"had": outputs, "has": head.outputs, "is_kept": head.is_kept}
    record["drawn"] = sorted({name.rpartition(".")[0] for name in drawn})
    return model


def make_examples(model: Any, task: Task) -> dict[str, Any]:
    """The rows of text have different lengths, so that the model cannot skip its mask."""
    if task.has_images:
        return {"pixel_values": torch.randn(3, *task.shape)}
    config = model.config.get_text_config()
    shapes = {one["name"]: one["shape"] for one in task.inputs}
    length = shapes["input_ids"][-1]
    places = torch.arange(length)
    lengths = torch.tensor([[length], [max(1, length * 2 // 3)], [max(1, length // 3)]])
    mask = (places < lengths).long()
    ids = torch.randint(config.vocab_size // 2, config.vocab_size, (3, length))
    ids[(places == lengths - 1) & (getattr(config, "eos_token_id", None) is not None)] = _end_id(
        config
    )
    examples = {
        "input_ids": ids.masked_fill(mask == 0, getattr(config, "pad_token_id", None) or 0),
        "attention_mask": mask,
        "token_type_ids": mask
        * (places >= lengths // 2)
        * (getattr(config, "type_vocab_size", 2) > 1),
    }
    if unknown := sorted(set(shapes) - set(examples)):
        raise Error(f"the importer cannot give it the input {unknown[0]}; use lockstep.from_torch")
    return {name: example for name, example in examples.items() if name in shapes}


def _end_id(config: Any) -> int:
    end = getattr(config, "eos_token_id", None)
    return int((end[0] if isinstance(end, list) else end) or 0)


def save(
    record: dict[str, Any], weights: dict[str, Any], images: dict[str, Any] | None, target: Path
) -> list[str]:
    """Gives warnings."""
    auto, _ = KINDS[images is not None]
    config = transformers.CONFIG_MAPPING[record["config"]["model_type"]].from_dict(record["config"])
    dtype = next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())
    model = auto.from_config(config, dtype=dtype)
    if set(model.state_dict()) != set(weights):
        raise Error(
            f"transformers {transformers.__version__} names the model's tensors otherwise than "
            f"{record['config']['transformers_version']}, which the run began with; install that"
        )
    model.load_state_dict(weights)
    model.save_pretrained(target, max_shard_size=1 << 60)
    del model
    loaded = auto.from_pretrained(target, dtype=dtype, **FROM_FOLDER).state_dict()
    for name, tensor in weights.items():
        if not torch.equal(loaded[name].to(tensor.dtype), tensor):
            raise Error(f"transformers does not load {name} as it saved it; upgrade transformers")
    return [] if images is None else _save_processor(record, images, target)


def _save_processor(record: dict[str, Any], images: dict[str, Any], target: Path) -> list[str]:
    with needing("pillow torchvision", extra="pretrained"):
        from lockstep.pretrained.images import find_differences, make_processor, reads_alike
    processor = make_processor(images)
    if "processor" in record:
        with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
            Path(folder, PROCESSOR).write_text(json.dumps(record["processor"]))
            published = _load_processor(Path(folder))
        processor = published if reads_alike(published, images) else processor
    processor.save_pretrained(target)
    return find_differences(images)
