"""Times a job in PyTorch at its best. It compiles before its turn, and runs nothing until then."""

import contextlib
import sys
import time
from collections.abc import Callable
from itertools import cycle, pairwise
from statistics import median
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from jobs import TIMED
from part import SKIPPED, Part, report
from runs import Settings
from torch_families import WithLoss, build_model
from torch_job import Data, descend, make_optimizer

ATTENTION = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
VOCABULARY_MULTIPLE = 128  # Products of other sizes miss the fastest kernels.


def compile_before_turn(part: Part, module: nn.Module) -> Callable[..., Tensor]:
    """The first call compiles both passes, waits for the turn, and only then uses the device."""
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._inductor.config.triton.cudagraphs = part.variant == "cuda-graphs"
    # The CPU only rehearses, so it traces the module but needs no C++ compiler.
    compiler = torch._dynamo.lookup_backend("inductor" if part.device == "cuda" else "aot_eager")

    def compile_and_wait(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
        start = time.monotonic()
        compiled = compiler(graph, examples)
        print(f"compiled in {time.monotonic() - start:.0f} s")
        part.wait_for_turn()
        return compiled

    function: Callable[..., Tensor] = torch.compile(module, backend=compile_and_wait, dynamic=False)
    return function


def time_steps(part: Part, job: Settings) -> tuple[float, float]:
    """Gives a step's seconds and the last loss. The data stays on the device."""
    sizes, device = part.job, part.device
    inputs, targets = Data(job, "train").take(slice(None))
    inputs, targets = inputs.to(device), targets.long().to(device)
    with torch.device(device):
        model = build_model(job["model"], inputs[:2])
    if any(isinstance(module, nn.Conv2d) for module in model.modules()):
        model = model.to(memory_format=torch.channels_last)
        inputs = inputs.to(memory_format=torch.channels_last)
    micro_batches = cycle(
        zip(*(t.split(sizes.micro_batch) for t in (inputs, targets)), strict=True)
    )
    count = sizes.batch // sizes.micro_batch
    optimizer = make_optimizer(job["optimizer"], model, fused=True)
    loss_of = compile_before_turn(part, WithLoss(model, job["loss"]))
    window_ends = []
    for step in range(1, sizes.steps + 1):
        for _ in range(count):
            with torch.autocast(device, torch.bfloat16, enabled=sizes.precision == "bf16"):
                loss = loss_of(*next(micro_batches))
            (loss / count if count > 1 else loss).backward()
        descend(job, step, model, optimizer)
        if step % sizes.window == 0:
            last_loss = loss.item()  # It waits for the device.
            window_ends.append(time.perf_counter())
    timed = pairwise(window_ends[sizes.warmup_windows - 1 :])
    return median(end - start for start, end in timed) / sizes.window, last_loss


def main() -> int:
    part = Part(__doc__, TIMED, "-pytorch")
    if part.device == "cuda" and not torch.cuda.is_available():
        report(f"PyTorch {torch.__version__} finds no GPU")
        return SKIPPED
    job = part.resolve(part.job.write_data(part.scratch, batches=2))
    if "vocab_size" in (config := job["model"].get("config", {})):
        config["vocab_size"] += -config["vocab_size"] % VOCABULARY_MULTIPLE
    torch.manual_seed(job["seed"])
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = part.job.precision != "fp32"
    torch.backends.cuda.matmul.allow_tf32 = part.job.precision != "fp32"
    attention = ATTENTION.get(part.variant or "") if part.device == "cuda" else None
    with sdpa_kernel(attention) if attention else contextlib.nullcontext():
        seconds, loss = time_steps(part, job)
    line = f"{part.job.describe_speed(seconds)} ({torch.__version__}, {part.variant})"
    line += f"; last loss {loss:.2f}"
    if part.device == "cuda":
        line += f"; {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    if part.step_seconds_file.exists():
        ratio = seconds / float(part.step_seconds_file.read_text())
        line += f"; Lockstep has {ratio:.2f} times that speed"
    report(line)
    return 0


if __name__ == "__main__":
    sys.exit(main())
