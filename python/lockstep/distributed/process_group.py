"""The methods that torch.distributed calls: each checks its arguments, and describes its call."""

import atexit
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed import NAME, carrier, meeting
from lockstep.distributed.calling import takes_short_forms, untraced
from lockstep.distributed.calls import Calls, Work
from lockstep.distributed.collectives import COMBINATIONS, Collectives
from lockstep.distributed.library import Handle
from lockstep.distributed.movers import SUMMED_TYPES, Host, Mover, Staged
from lockstep.errors import Error

_OLDEST_PYTORCH = "2.9"
_EXIT_PATIENCE_SECONDS = 10

Tensors = Sequence[Tensor]


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f'the back end "{NAME}" has no {what}; for that, use a group from '
        'torch.distributed.new_group(backend="gloo") or "nccl"'
    )


def _lacking(what: str) -> Callable[..., NoReturn]:
    return lambda *arguments, **keywords: _refuse(what)


def _op_of(options: Any, tensors: Tensors) -> str:
    """Without options, it is a sum."""
    name: str = "SUM" if options is None else options.reduceOp.op.name
    if name not in COMBINATIONS and (name != "AVG" or tensors[0].dtype not in SUMMED_TYPES):
        _refuse(f"ReduceOp.{name} of {tensors[0].dtype}")
    return name


def _describe(tensor: Tensor) -> str:
    place = "" if tensor.is_cpu else f" on {tensor.device.type}"
    return f"{tensor.numel():,} {str(tensor.dtype).removeprefix('torch.')}{place}"


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        _refuse("collectives over several tensors of one rank, other than the coalesced ones")
    return items[0]


def _require_like(call: str, given: Tensors, count: int, model: Tensor, elements: int) -> None:
    wanted = [(elements, model.dtype)] * count
    if [(tensor.numel(), tensor.dtype) for tensor in given] != wanted:
        raise ValueError(
            f"{NAME}: {call} needs {count} of its tensors to have {elements:,} elements of "
            f"{model.dtype}, but was given {', '.join(map(_describe, given)) or 'none'}; "
            "pad parts of unequal sizes, which this back end does not take"
        )


@untraced
@takes_short_forms
class ProcessGroup(dist.ProcessGroup):
    # PyTorch asks a group's back end for these.
    supports_splitting = supports_coalescing = False

    def __init__(self, settings: Any, nccl_options: Any) -> None:
        if torch.__version__ < _OLDEST_PYTORCH:
            raise Error(f'the back end "{NAME}" needs PyTorch {_OLDEST_PYTORCH} or later')
        super().__init__(settings.group_rank, settings.group_size)
        self._settings, self._nccl_options = settings, nccl_options
        self._rank, self._size = settings.group_rank, settings.group_size
        self._name = self._description = ""
        members = list(settings.global_ranks_in_group)
        is_renumbered = members != list(range(len(members)))
        note = (
            f"in the group of ranks {members}, which counts them from 0: " if is_renumbered else ""
        )
        self._handle = Handle(f"{NAME}: {note}")
        self._calls = Calls(self._handle)
        self._host = Host(self._handle)
        self._carrier: carrier.Carrier | None = None
        self._streams: dict[torch.device, Any] = {}
        self._process = os.getpid()
        try:
            meeting.connect(self._handle, settings)
        except BaseException:
            self._calls.close()
            raise
        self._calls.start()
        atexit.register(self._close_at_exit)

    def _mover_for(self, device: torch.device) -> Mover:
        if device.type not in carrier.BACKENDS:
            return self._host if device.type == "cpu" else Staged(self._host)
        if self._carrier is None:
            self._carrier = carrier.Carrier(
                self._handle, self._settings, self._nccl_options, device, Staged(self._host)
            )
        return self._carrier

    def _submit(
        self,
        call: str,
        options: Any,
        inputs: Tensors,
        outputs: Tensors,
        action: Callable[[Collectives], None],
    ) -> Work:
        device = (inputs or outputs)[0].device
        for tensor in (*inputs, *outputs):
            if tensor.layout != torch.strided:
                _refuse(f"{call.split()[0]} of {tensor.layout} tensors")
            if tensor.numel() and not tensor.data_ptr():
                _refuse(f"{call.split()[0]} of a {type(tensor).__name__} with no memory of its own")
            if tensor.device != device:
                raise ValueError(f"{NAME}: {call} has tensors on {device} and {tensor.device}")

        def run() -> None:
            action(Collectives(self._mover_for(device), work.text, self._rank, self._size))

        on_stream = self._on_own_stream(device, run) if device.type == "cuda" else run
        work: Work = Work(call, on_stream, [*outputs])
        # On the main thread, a signal's exception could be lost in a carrier's callback.
        needs_thread = device.type != "cpu" or device.type in carrier.BACKENDS
        return self._calls.submit(work, getattr(options, "asyncOp", True), needs_thread)

    def _on_own_stream(self, device: torch.device, run: Callable[[], None]) -> Callable[[], None]:
        """The result follows the caller's queued work, and is complete when it returns."""
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        stream, ready = self._streams[device], torch.cuda.current_stream(device).record_event()

        def run_on_stream() -> None:
            torch.cuda.set_device(
                device
            )  # Of the group's thread, where futures' callbacks run too.
            ready.synchronize()  # The time until then is neither waiting for peers, nor a hang.
            with torch.cuda.stream(stream):
                run()
            stream.synchronize()

        return run_on_stream

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        op = _op_of(opts, tensors)
        call = f"all_reduce ({op}) of {', '.join(map(_describe, tensors))}"
        return self._submit(call, opts, (), tensors, lambda c: c.reduce_each(tensors, tensors, op))

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        data, op, root = _only(tensors), _op_of(opts, tensors), opts.rootRank
        call = f"reduce ({op}) of {_describe(data)} to rank {root}"
        return self._submit(call, opts, (), tensors, lambda c: c.reduce_to(root, data, op))

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        target, sources, op = _only(outputs), _only(inputs), _op_of(opts, outputs)
        call = f"reduce_scatter ({op}) of {_describe(target)} for each rank"
        _require_like(call, sources, self._size, target, target.numel())
        return self._submit(
            call, opts, sources, outputs, lambda c: c.reduce_scatter(sources, target, op)
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        op = _op_of(opts, outputs)
        call = f"reduce_scatter ({op}) of {', '.join(map(_describe, outputs))} for each rank"
        for source, target in zip(inputs, outputs, strict=True):
            _require_like(call, [source], 1, target, target.numel() * self._size)
        return self._submit(
            call, opts, inputs, outputs, lambda c: c.reduce_each(inputs, outputs, op)
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        data, root = _only(tensors), opts.rootRank
        call = f"broadcast of {_describe(data)} from rank {root}"
        return self._submit(call, opts, (), tensors, lambda c: c.broadcast(data, root))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        targets, source = _only(outputs), _only(inputs)
        call = f"all_gather of {_describe(source)}"
        _require_like(call, targets, self._size, source, source.numel())
        return self._submit(
            call, opts, inputs, targets, lambda c: c.all_gather_list(source, targets)
        )

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call = f"all_gather of {', '.join(map(_describe, inputs))}"
        for source, target in zip(inputs, outputs, strict=True):
            _require_like(call, [target], 1, source, source.numel() * self._size)
        return self._submit(
            call, opts, inputs, outputs, lambda c: c.all_gather_each(inputs, outputs)
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        source, root = _only(inputs), opts.rootRank
        targets = _only(outputs) if root == self._rank else []
        call = f"gather of {_describe(source)} to rank {root}"
        _require_like(call, targets, self._size * (root == self._rank), source, source.numel())
        return self._exchange(call, opts, {root: source}, dict(enumerate(targets)))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        parts = output.view(-1).tensor_split(self._size) if opts.rootRank == self._rank else []
        return self.gather([parts], [input], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        target, root = _only(outputs), opts.rootRank
        sources = _only(inputs) if root == self._rank else []
        call = f"scatter of {_describe(target)} from rank {root}"
        _require_like(call, sources, self._size * (root == self._rank), target, target.numel())
        return self._exchange(call, opts, dict(enumerate(sources)), {root: target})

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        dtypes = {tensor.dtype for tensor in (*inputs, *outputs)}
        if not len(inputs) == len(outputs) == self._size or len(dtypes) > 1:
            raise ValueError(f"{NAME}: all_to_all needs {self._size} tensors each way, of one type")
        call = f"all_to_all of {inputs[0].dtype} on {inputs[0].device.type}"
        return self._exchange(call, opts, dict(enumerate(inputs)), dict(enumerate(outputs)))

    def _exchange(
        self, call: str, options: Any, sources: dict[int, Tensor], targets: dict[int, Tensor]
    ) -> Work:
        inputs, outputs = [*sources.values()], [*targets.values()]
        return self._submit(call, options, inputs, outputs, lambda c: c.exchange(sources, targets))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        got_rows: list[int],
        sent_rows: list[int],
        opts: Any = None,
    ) -> Work:
        call = f"all_to_all of {input.dtype} on {input.device.type}"

        def counts_of(tensor: Tensor, rows: list[int]) -> list[int]:
            rows = rows or [len(tensor) // self._size] * self._size
            if len(rows) != self._size or min(rows) < 0 or sum(rows) != len(tensor):
                raise ValueError(
                    f"{NAME}: all_to_all cannot split {len(tensor)} rows as {rows} "
                    f"among {self._size} ranks"
                )
            return [count * math.prod(tensor.shape[1:]) for count in rows]

        sent, got = counts_of(input, sent_rows), counts_of(output, got_rows)
        _require_like(call, [output], 1, input, sum(got))
        return self._submit(
            call, opts, [input], [output], lambda c: c.all_to_all(input, sent, output, got)
        )

    def barrier(self, opts: Any = None) -> Work:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # Scripts rely on NCCL's barrier for this.
        work: Work = Work("barrier", lambda: self._host.barrier(work.text), [])
        return self._calls.submit(work, getattr(opts, "asyncOp", True))

    allreduce_coalesced = allreduce
    # The names of these in PyTorch 2.9.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    send = _lacking("send")
    recv = recv_anysource = recvAnysource = _lacking("recv")
    allgather_coalesced = _lacking("all_gather_coalesced")
    _start_coalescing = _lacking("coalescing by device")
    set_timeout = _lacking("timeout but the one that its group is made with")

    def abort(self) -> None:
        self._calls.abort()

    def shutdown(self) -> None:
        atexit.unregister(self._close_at_exit)
        self._close(None)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:  # A forked child shares the sockets.
            self._close(_EXIT_PATIENCE_SECONDS)

    def _close(self, patience: float | None) -> None:
        try:
            self._calls.close(patience)
        finally:
            if self._carrier is not None:
                self._carrier.close(aborts=patience is not None)

    # A group that PyTorch did not make has no inner back end to keep these for it.

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """Until the group is registered, any would make PyTorch attach a recorder that crashes."""
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device(kind) for kind in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]]

    def get_group_store(self) -> Any:
        return self._settings.store

    def getBackendName(self) -> str:
        return NAME

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description
