"""Lets one of PyTorch's own back ends move a device's tensors, and has the results checked."""

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed import library
from lockstep.distributed.evidence import Evidence, checksum, project
from lockstep.distributed.movers import SUMMED_TYPES, Mover, overwrite

_SLOWEST_BYTES_PER_SECOND = 10e6
_POLL_SECONDS = 50e-6


def _open_nccl(store: Any, rank: int, size: int, options: Any) -> Any:
    """After an error, PyTorch is to end only the communicator, and not the process."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    os.putenv(name, "2")  # os.environ keeps the script's own value.
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options or dist.ProcessGroupNCCL.Options())
    finally:
        os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)


# By the type of device: a name for messages, and what opens the back end.
BACKENDS: dict[str, tuple[str, Callable[[Any, int, int, Any], Any]]] = {
    "cuda": ("nccl", _open_nccl)
}


class _Unchecked:
    """The back end's collectives on flat tensors, with a deadline and under the drills."""

    def __init__(
        self, handle: library.Handle, rank: int, size: int, opener: Callable[[], Any]
    ) -> None:
        self._handle, self._rank, self._size, self._open = handle, rank, size, opener
        self._backend: Any = None
        self._has_drills = bool(os.environ.get("LOCKSTEP_DRILL"))
        self.failure = ""  # After one, the back end is not called again.

    def all_reduce(self, data: Tensor) -> None:
        self._call(["allreduce"], data, [data])
        self._tap([data] * self._size)

    def reduce_scatter(self, source: Tensor, target: Tensor) -> None:
        self._call(["reduce_scatter_single", "_reduce_scatter_base"], source, target, source)
        self._tap([target] * self._size)

    def broadcast(self, data: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._call(["broadcast"], data, [data], options)
        self._tap([data if sender == root else data[:0] for sender in range(self._size)])

    def all_gather(self, source: Tensor, target: Tensor) -> None:
        self._call(["all_gather_single", "_allgather_base"], target, target, source)
        self._tap(target.tensor_split(self._size))

    def all_to_all(self, source: Tensor, sent: list[int], target: Tensor, got: list[int]) -> None:
        arguments = target, source, got, sent, dist.AllToAllOptions()
        self._call(["all_to_all_single", "alltoall_base"], max(source, target, key=len), *arguments)
        self._tap(target.split(got))

    def _call(self, names: list[str], largest: Tensor, *arguments: Any) -> None:
        """`names` are the method's in PyTorch's releases."""
        if self.failure:
            return
        try:
            self._backend = self._backend or self._open()
            method = next(getattr(self._backend, n) for n in names if hasattr(self._backend, n))
            method(*arguments).wait()
            if largest.is_cuda:
                self._await_stream(largest.nbytes)
        except (RuntimeError, TimeoutError) as error:
            self.failure = " ".join(str(error).split()) or type(error).__name__
            self.close(aborts=True)

    def _await_stream(self, size: int) -> None:
        limit = self._handle.library.lockstep_link_timeout_seconds()
        limit += size / _SLOWEST_BYTES_PER_SECOND
        done, start = torch.cuda.current_stream().record_event(), time.monotonic()
        while not done.query():
            if time.monotonic() - start > limit:
                raise TimeoutError(f"a collective hung for {limit:.0f} s")
            time.sleep(_POLL_SECONDS)

    def _tap(self, arrivals: Sequence[Tensor]) -> None:
        for sender, arrived in enumerate(arrivals if self._has_drills else []):
            if sender != self._rank:
                copy = arrived.cpu()
                self._handle.library.lockstep_carrier_tap(
                    self._handle.address, sender, copy.data_ptr(), copy.nbytes
                )
                overwrite(arrived, copy)

    def close(self, aborts: bool) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort() if aborts else backend.shutdown()


class Carrier:
    """A Mover. `detour` takes over if the back end keeps failing its checks."""

    def __init__(
        self,
        handle: library.Handle,
        settings: Any,
        options: Any,
        device: torch.device,
        detour: Mover,
    ) -> None:
        name, open_backend = BACKENDS[device.type]
        rank, size = settings.group_rank, settings.group_size
        store = dist.PrefixStore(f"lockstep/{name}", settings.store)
        self._handle, self._rank, self._size, self._device = handle, rank, size, device
        self._backend = _Unchecked(
            handle, rank, size, lambda: open_backend(store, rank, size, options)
        )
        self._detour = detour
        self._is_in_use = ctypes.c_bool(True)
        self._callback = library.CarrierRun(self._run_for_link_check)
        handle.library.lockstep_add_carrier(handle.address, name.encode(), self._callback)

    def sum(self, call: bytes, source: Tensor, target: Tensor, divisor: int) -> None:
        dtype = torch.promote_types(source.dtype, torch.float32)
        scatters = source.numel() > target.numel()
        result = target

        def attempt() -> Evidence:
            nonlocal result
            addends = source.detach().view(-1).to(dtype, copy=not scatters)
            claims = torch.cat([*map(project, addends.tensor_split(self._size if scatters else 1))])
            if scatters:
                result = addends.new_empty(target.numel())
                self._backend.reduce_scatter(addends, result)
            else:
                result = addends
                self._backend.all_reduce(result)
            results = project(result)[:, 0].contiguous().cpu()
            return Evidence(0, claims.cpu(), results, scatters * self._rank * len(results))

        if self._carry(call, attempt, dtype):
            overwrite(target, result.div_(divisor) if divisor > 1 else result)
        else:
            self._detour.sum(call, source, target, divisor)

    def broadcast(self, call: bytes, data: Tensor, root: int) -> None:
        def attempt() -> Evidence:
            flat = _bytes_of(data.clone() if self._rank == root else data)
            sent = checksum(flat, root) * self._size if self._rank == root else 0
            self._backend.broadcast(flat, root)
            return Evidence(balance=int(sent - checksum(flat, root)))

        if not self._carry(call, attempt):
            self._detour.broadcast(call, data, root)

    def all_gather(self, call: bytes, source: Tensor, target: Tensor) -> None:
        source = source.clone()  # It may lie in the target, which a failed attempt can spoil.
        own, whole = _bytes_of(source), _bytes_of(target)

        def attempt() -> Evidence:
            sent = checksum(own, self._rank) * self._size
            self._backend.all_gather(own, whole)
            return Evidence(balance=int(sent - _checksums(whole.tensor_split(self._size))))

        if not self._carry(call, attempt):
            self._detour.all_gather(call, source, target)

    def all_to_all(
        self, call: bytes, source: Tensor, sent: Sequence[int], target: Tensor, got: Sequence[int]
    ) -> None:
        out, into = _bytes_of(source), _bytes_of(target)
        out_bytes, in_bytes = ([n * source.itemsize for n in counts] for counts in (sent, got))

        def attempt() -> Evidence:
            total = sum(checksum(part, self._rank) for part in out.split(out_bytes))
            self._backend.all_to_all(out, out_bytes, into, in_bytes)
            return Evidence(balance=int(total - _checksums(into.split(in_bytes))))

        if not self._carry(call, attempt):
            self._detour.all_to_all(call, source, sent, target, got)

    def _carry(
        self, call: bytes, attempt: Callable[[], Evidence], dtype: torch.dtype = torch.float32
    ) -> bool:
        """Repeats `attempt` until it is right, or else gives false."""
        functions, group = self._handle.library, self._handle.address
        is_right = ctypes.c_bool(False)
        while self._is_in_use and not is_right:
            self._handle.check(functions.lockstep_carrier_begin(group, call, self._is_in_use))
            if not self._is_in_use:
                self._backend.close(aborts=True)
                break
            seen = attempt()
            claims = seen.claims.data_ptr(), len(seen.claims)
            results = seen.results.data_ptr(), seen.first_result, len(seen.results)
            failure = self._backend.failure.encode(errors="replace")
            self._handle.check(
                functions.lockstep_carrier_judge(
                    group, failure, seen.balance, *claims, *results, SUMMED_TYPES[dtype], is_right
                )
            )
        return is_right.value

    def _run_for_link_check(
        self, collective: bytes, source: int, target: int, size: int, answer: Any
    ) -> None:
        def host_bytes(address: int, parts: int) -> Tensor:
            memory = (ctypes.c_char * (size * parts)).from_address(address)
            return torch.frombuffer(memory, dtype=torch.uint8)

        sent = host_bytes(source, self._size if collective == b"all_to_all" else 1)
        arrived = host_bytes(
            target, self._size if collective in (b"all_to_all", b"all_gather") else 1
        )
        out, into = sent.to(self._device), arrived.to(self._device)
        match collective:
            case b"all_reduce":
                self._backend.all_reduce(into.view(torch.int32))
            case b"broadcast":
                self._backend.broadcast(into, 0)
            case b"all_gather":
                self._backend.all_gather(out, into)
            case _:
                self._backend.all_to_all(out, [size] * self._size, into, [size] * self._size)
        arrived.copy_(into)
        self._handle.answer(answer, self._backend.failure)

    def close(self, aborts: bool) -> None:
        self._backend.close(aborts)


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.data.view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _checksums(parts_by_sender: Sequence[Tensor]) -> Tensor:
    return torch.stack([checksum(part, i) for i, part in enumerate(parts_by_sender)]).sum()
