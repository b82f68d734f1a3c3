"""timm's image classifiers."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file, save_file

from lockstep.errors import Error
from lockstep.pretrained.task import Task

IMAGE_KEYS = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
LABEL_KEYS = ("label_names", "label_descriptions", "id2label", "label2id", "label_offset")


def _read_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    # A name with a prefix, such as hf-hub:, would make timm fetch another model.
    if ":" in config["architecture"] or not timm.is_model(config["architecture"]):
        raise Error(
            f"timm {timm.__version__} has no architecture {config['architecture']!r}; upgrade timm"
        )
    if "pretrained_cfg" not in config:  # Older files have its keys at the top.
        config["pretrained_cfg"] = {key: config.pop(key) for key in IMAGE_KEYS if key in config}
    return config


def _create(config: dict[str, Any]) -> Any:
    """Its weights are random. Only `model_args` shapes it, as in timm's own loader."""
    arguments = {**config.get("model_args", {})}
    # These would have timm read other files, which may be pickles.
    if unsafe := [key for key in arguments if key.startswith(("pretrained", "checkpoint"))]:
        raise Error(f"its model_args name other weights ({unsafe[0]}); remove that from a copy")
    classes = config.get("num_classes", config["pretrained_cfg"].get("num_classes"))
    arguments |= {} if classes is None else {"num_classes": classes}
    stated = {k: v for k, v in config["pretrained_cfg"].items() if k in IMAGE_KEYS}
    return timm.create_model(
        config["architecture"], pretrained=False, pretrained_cfg_overlay=stated, **arguments
    )


def _labels_of(config: dict[str, Any]) -> list[str]:
    labels = config.get("label_names") or config.get("id2label") or []
    if isinstance(labels, dict):
        labels = [labels.get(str(n), n) for n in range(config.get("num_classes", len(labels)))]
    return [] if labels[:1] == ["LABEL_0"] else [str(name) for name in labels]


def describe(folder: Path) -> dict[str, Any]:
    config = _read_config(folder)
    images = timm.data.resolve_data_config(pretrained_cfg=config["pretrained_cfg"] or {"": ""})
    for key in ("alpha", "crop_rounding"):  # Lockstep's exports may have these.
        images |= {key: config[f"image_{key}"]} if f"image_{key}" in config else {}
    return {
        "library": "timm",
        "label_names": _labels_of(config),
        "channels": config.get("model_args", {}).get("in_chans", images["input_size"][0]),
        "images": images,
    }


def load(folder: Path, task: Task, record: dict[str, Any]) -> Any:
    """Gives the model for `task`, and completes the import `record`."""
    if not task.has_images:
        raise Error("timm's models take images; choose a model of transformers for texts")
    config = _read_config(folder)
    model = _create(config)
    # transformers' wrapper for timm's models may put its own name in front.
    stored = load_file(folder / "model.safetensors")
    try:
        model.load_state_dict({k.removeprefix("timm_model."): v for k, v in stored.items()})
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise Error(
            f"its weights do not fit its config.json ({cause}); download it again"
        ) from None
    outputs, labels = model.num_classes, _labels_of(config)
    head = task.choose_head(outputs, labels)
    before = dict(model.named_parameters())
    if not head.is_kept:
        model.reset_classifier(head.outputs)
    if not head.is_kept or (head.names and head.names[0] != "0"):
        for part in (config, config["pretrained_cfg"]):
            for key in LABEL_KEYS:
                part.pop(key, None)
        config |= {"label_names": head.names} if head.names else {}
    for part in (config, config["pretrained_cfg"], config.get("model_args", {})):
        part.update(
            {"num_classes": head.outputs} if part is config or "num_classes" in part else {}
        )
    drawn = [name for name, tensor in model.named_parameters() if before.get(name) is not tensor]
    record["config"] = {
        k: v for k, v in config.items() if not k.startswith(("lockstep_", "image_"))
    }
    record["head"] = {"had": outputs, "has": head.outputs, "is_kept": head.is_kept}
    record["drawn"] = sorted({name.rpartition(".")[0] for name in drawn})
    return model


def make_examples(model: Any, task: Task) -> Any:
    return (torch.randn(3, *task.shape),)


def save(
    record: dict[str, Any], weights: dict[str, Any], images: dict[str, Any] | None, target: Path
) -> list[str]:
    """Gives warnings."""
    config = record["config"]
    # The published sizes for testing go with the published training.
    kept = {k: v for k, v in config["pretrained_cfg"].items() if not k.startswith("test_")}
    config["pretrained_cfg"] = kept
    for key, value in (images or {}).items():
        if key in IMAGE_KEYS:
            kept[key] = value
        else:
            config[f"image_{key}"] = value
    try:
        _create(config).load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise Error(
            f"timm {timm.__version__} does not load the run's weights ({cause}); "
            "install the version that the run began with"
        ) from None
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config))
    return []
