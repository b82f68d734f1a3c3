"""Says with transformers' image processors how Lockstep reads images.

The `images` here have the keys of timm's pretrained_cfg, and `crop_rounding`.
"""

import json
import math
from typing import Any

import numpy
import transformers
from PIL import Image

FILTERS = {"bilinear": 2, "bicubic": 3}  # Pillow's numbers.


def settings_of(processor: Any) -> dict[str, Any]:
    """Gives the processor's settings, with its class's defaults."""
    settings: dict[str, Any] = json.loads(processor.to_json_string())
    settings.pop("default_to_square", None)  # The sizes already show its effect.
    settings["do_center_crop"] = bool(settings.get("do_center_crop"))
    settings["do_normalize"] = bool(settings.get("do_normalize"))
    return settings


def make_processor(images: dict[str, Any]) -> Any:
    channels, height, width = images["input_size"]
    scaled = [math.floor(side / images["crop_pct"]) for side in (height, width)]
    squashes = images["crop_mode"] == "squash"
    return transformers.BitImageProcessor(
        size={"height": scaled[0], "width": scaled[1]}
        if squashes
        else {"shortest_edge": max(scaled)},
        resample=FILTERS[images["interpolation"]],
        do_center_crop=True,
        crop_size={"height": height, "width": width},
        image_mean=images["mean"],
        image_std=images["std"],
        do_convert_rgb=channels == 3,
    )


def reads_alike(processor: Any, images: dict[str, Any]) -> bool:
    """Tries noise of two shapes, since a processor's class may do more than its settings say."""
    ours = make_processor(images)
    random = numpy.random.default_rng(0)
    for shape in ((301, 413), (97, 64)):
        image = Image.fromarray(random.integers(0, 256, (*shape, 3), dtype=numpy.uint8))
        image = image if images["input_size"][0] == 3 else image.convert("L")
        try:
            theirs = processor(image, return_tensors="pt")["pixel_values"]
        except (ValueError, RuntimeError):  # It takes another number of channels.
            return False
        own = ours(image, return_tensors="pt")["pixel_values"]
        if theirs.shape != own.shape or (theirs - own).abs().max() > 1e-4:
            return False
    return True


def find_differences(images: dict[str, Any]) -> list[str]:
    """Gives a warning for each way in which make_processor's result differs from `images`."""
    _, height, width = images["input_size"]
    warnings = []
    crops = images["crop_mode"] == "center" or images["crop_pct"] < 1
    if crops and images.get("crop_rounding") != "down":
        warnings.append(
            "the export's crops may lie a pixel off those of training; "
            "data.train.crop_rounding: down trains as transformers crops"
        )
    if images["crop_mode"] == "center" and height != width:
        warnings.append("transformers scales images otherwise for a crop that is not square")
    return warnings
