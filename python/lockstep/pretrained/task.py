"""What a job's data asks of a classifier. launcher/preflight/importing.cc describes it."""

import math
from dataclasses import dataclass
from typing import Any

from lockstep.errors import Error

MOST_CLASSES = 1 << 20


@dataclass(frozen=True)
class Head:
    outputs: int
    names: list[str]  # Empty if the outputs go by number.
    is_kept: bool  # Whether a published head's outputs mean the same.


@dataclass(frozen=True)
class Task:
    inputs: list[dict[str, Any]]  # Each has a `name`, which may be empty, and a sample's `shape`.
    loss: str
    target_shape: list[int]
    class_names: list[str]
    target_columns: list[str]
    labels: dict[str, int] | None = None  # Classes without names: the `largest` and `distinct`.

    def __post_init__(self) -> None:
        names = [one["name"] for one in self.inputs]
        if not (len(self.shape) == 3 and len(names) == 1) and "input_ids" not in names:
            raise Error(
                "the importer takes images of [C, H, W], a table's `text` column, or arrays named "
                "input_ids and attention_mask, but the data gives "
                + ", ".join(f"{one['name'] or 'samples'} of {one['shape']}" for one in self.inputs)
            )
        size = math.prod(self.target_shape)
        if self.loss == "model" or (
            size > 1 and (self.loss == "cross_entropy" or len(self.target_shape) > 1)
        ):
            what = "its own loss" if self.loss == "model" else f"targets of {self.target_shape}"
            raise Error(
                f"it is imported as a classifier, which cannot be trained on {what}; "
                "build the model in Python, and use lockstep.from_torch"
            )

    @property
    def shape(self) -> list[int]:
        return list(self.inputs[0]["shape"])

    @property
    def has_images(self) -> bool:
        return len(self.shape) == 3

    @property
    def problem_type(self) -> str:
        """As transformers names it."""
        return {
            "cross_entropy": "single_label_classification",
            "bce_with_logits": "multi_label_classification",
        }.get(self.loss, "regression")

    def choose_head(self, outputs: int, names: list[str]) -> Head:
        """Takes the published head's size, which is 0 if there is none, and its labels, if any."""
        if self.labels is not None:
            count = self.labels["largest"] + 1
            # Labels that leave most numbers out are a few of the published classes.
            if count == outputs or (count < outputs and count > 2 * self.labels["distinct"]):
                return Head(outputs, names, is_kept=True)
            if not 2 <= count <= MOST_CLASSES:
                raise Error(
                    f"the largest label is {count - 1}; number the classes from 0, "
                    "or choose a loss for regression"
                )
            return Head(count, [], is_kept=False)
        if self.loss == "cross_entropy":
            count, own = len(self.class_names), self.class_names
        else:
            count = math.prod(self.target_shape)
            # One logit stands for the second of two classes.
            own = self.class_names[1:] or self.target_columns
            own = own if len(own) == count else []
        are_same = [name.casefold() for name in own] == [name.casefold() for name in names]
        # Classes that are named 0, 1 and so on are numbers too.
        are_numbers = own in ([], [str(number) for number in range(count)])
        are_numbers &= not any(name.isdigit() for name in names)
        # Numbers to predict are no classes, whatever the head's size.
        fits = are_same or (are_numbers and self.loss == "cross_entropy")
        return Head(count, own, is_kept=count == outputs and fits)
