"""The ways to run a job in PyTorch DDP that might be the fastest. Does not import PyTorch."""

from enum import StrEnum

from runs import Settings, has_part


class Option(StrEnum):
    TUNED_MALLOC = "tuned malloc"
    CHANNELS_LAST = "channels-last"
    PLAIN_ATTENTION = "plain attention"
    ONEDNN_LINEAR = "oneDNN linear"
    COMPILED = "compiled"


type Variant = tuple[Option, ...]


def variant_name(variant: Variant) -> str:
    return ", ".join(["DDP", *(o for o in variant if o != Option.TUNED_MALLOC)]) + (
        "" if Option.TUNED_MALLOC in variant else ", stock malloc"
    )


def variants(job: Settings) -> list[Variant]:
    """The first is what a user gets without trying, and tends to need the least memory."""
    is_transformer = has_part(job, "gpt2", "llama", "distilbert", "vit")
    tuned: Variant = (Option.TUNED_MALLOC,)
    is_convolutional = has_part(job, "resnet", "resnet18-imported", "unet")
    if is_convolutional or has_part(job, "conv2d"):
        tuned += (Option.CHANNELS_LAST,)
    # Which kernels win depends on the processor, so each gets its turn.
    kernels = [tuned]
    if job["train"]["precision"] == "bf16":
        if is_transformer:
            kernels.append((*tuned, Option.PLAIN_ATTENTION))
    elif not is_convolutional:
        kernels.append((*tuned, Option.ONEDNN_LINEAR))
    # A transformer has so many small ops that compiling always pays.
    eager = [] if is_transformer else kernels
    return [(), *eager, *((*options, Option.COMPILED) for options in kernels)]
