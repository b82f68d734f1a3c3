"""The ways to run a job in PyTorch that might be the fastest. Does not import PyTorch."""

from enum import StrEnum

from runs import FRUGAL_MALLOC, TUNED_MALLOC, Settings, has_part, is_sharded


class Option(StrEnum):
    FSDP = "FSDP2"
    ZERO = "ZeRO"
    NO_RESHARDING = "no resharding"  # FSDP2 keeps a block's weights from one pass to the other.
    TUNED_MALLOC = "tuned malloc"
    FRUGAL_MALLOC = "frugal malloc"
    CHANNELS_LAST = "channels-last"
    PLAIN_ATTENTION = "plain attention"
    ONEDNN_LINEAR = "oneDNN linear"
    COMPILED = "compiled"
    LOCKSTEP_BACKEND = "on Lockstep's back end"


type Variant = tuple[Option, ...]

MALLOCS = {Option.TUNED_MALLOC: TUNED_MALLOC, Option.FRUGAL_MALLOC: FRUGAL_MALLOC}


def variant_name(variant: Variant) -> str:
    words = [option.value for option in variant if option != Option.TUNED_MALLOC]
    first = [] if Option.FSDP in variant else ["DDP"]
    last = [] if MALLOCS.keys() & variant else ["stock malloc"]
    return ", ".join(first + words + last)


def variants(job: Settings) -> list[Variant]:
    """The first tends to need the least memory. Unsharded, it is what a user gets by default."""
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
    fast = [*eager, *((*options, Option.COMPILED) for options in kernels)]
    if not is_sharded(job):
        return [(), *fast]
    # Under the stock malloc, the buffers that FSDP2 frees leave holes that double its memory.
    frugal = (Option.FSDP, Option.FRUGAL_MALLOC)
    layouts = [(Option.ZERO,), (Option.FSDP, Option.NO_RESHARDING)]
    return [frugal, *(layout + options for layout in layouts for options in fast)]
