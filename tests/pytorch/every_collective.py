"""Calls every collective on this rank, and compares with what each rank works out alone."""

import functools
import itertools

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
OTHERS = torch.uint8, torch.int16, torch.int32, torch.int64
# The largest spans several windows and pieces.
SHAPES = (), (0,), (5, 3), (1031,), (3, 100_003)


class Checker:
    def __init__(self, device, group=None):
        self.device, self.group = device, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.source = torch.Generator().manual_seed(0)
        self.modes = itertools.cycle([False, True, False])

    def draw(self, shape, dtype=torch.float32):
        """Gives a tensor for each rank. Small whole numbers add up exactly in any order."""
        values = torch.randint(1, 1000, (self.size, *shape), generator=self.source)
        return [*(values / 8 - 60 if dtype.is_floating_point else values).to(self.device, dtype)]

    def call(self, collective, *arguments, **keywords):
        work = collective(*arguments, group=self.group, async_op=next(self.modes), **keywords)
        if work is not None:
            work.wait()

    def in_world(self, rank):
        return dist.get_process_group_ranks(self.group or dist.group.WORLD)[rank]

    def expect(self, got, wanted):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)

    def combined(self, tensors, op):
        dtype = tensors[0].dtype
        if op in (ReduceOp.SUM, ReduceOp.AVG) and dtype.is_floating_point:
            total = (
                torch.stack(tensors).double().sum(0).to(torch.promote_types(dtype, torch.float32))
            )
            return (total.cpu() / (self.size if op == ReduceOp.AVG else 1)).to(self.device, dtype)
        names = {
            "SUM": "add",
            "PRODUCT": "mul",
            "MAX": "maximum",
            "MIN": "minimum",
            "BXOR": "bitwise_xor",
        }
        return functools.reduce(getattr(torch, names[op.name]), tensors)

    def reductions(self):
        cases = [(d, op) for d in FLOATS for op in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MAX)]
        cases += [(d, op) for d in OTHERS for op in (ReduceOp.SUM, ReduceOp.MIN)]
        cases += [(torch.int32, ReduceOp.PRODUCT), (torch.int64, ReduceOp.BXOR)]
        for (dtype, op), shape in itertools.product(cases, SHAPES):
            given = self.draw(shape, dtype)
            data = given[self.rank].clone()
            self.call(dist.all_reduce, data, op)
            self.expect(data, self.combined(given, op))

            given = self.draw((self.size, *shape), dtype)
            self.call(dist.reduce_scatter_tensor, data, given[self.rank].clone(), op)
            self.expect(data, self.combined([each[self.rank] for each in given], op))
        given, root = self.draw((7, 9)), self.size - 1
        data = given[self.rank].clone()
        self.call(dist.reduce, data, self.in_world(root))
        self.expect(
            data, self.combined(given, ReduceOp.SUM) if self.rank == root else given[self.rank]
        )

    def moves(self):
        last = self.size - 1
        for dtype, shape in itertools.product((torch.uint8, torch.bfloat16, torch.int64), SHAPES):
            given = self.draw(shape, dtype)
            own, parts = given[self.rank], [torch.zeros_like(each) for each in given]
            data = own.clone()
            self.call(dist.broadcast, data, self.in_world(last))
            self.expect(data, given[last])
            self.call(dist.all_gather, parts, own)
            self.expect(parts, given)
            whole = torch.zeros_like(torch.stack(given))
            self.call(dist.all_gather_into_tensor, whole, own)
            self.expect(whole, torch.stack(given))
            parts = [torch.zeros_like(each) for each in given] if self.rank == last else None
            self.call(dist.gather, own, parts, self.in_world(last))
            self.expect(parts, given if self.rank == last else None)
            self.call(dist.scatter, data, parts, self.in_world(last))
            self.expect(data, own)

    def all_to_all(self):
        """Rank a sends a + 2b rows to rank b."""
        ranks = range(self.size)
        table = [[self.draw((a + 2 * b, 3))[0] for b in ranks] for a in ranks]
        sent, wanted = table[self.rank], [row[self.rank] for row in table]
        got = [torch.zeros_like(part) for part in wanted]
        self.call(dist.all_to_all, got, sent)
        self.expect(got, wanted)
        whole = torch.zeros_like(torch.cat(wanted))
        self.call(
            dist.all_to_all_single, whole, torch.cat(sent), [*map(len, got)], [*map(len, sent)]
        )
        self.expect(whole, torch.cat(wanted))

    def awkward_tensors(self):
        given = self.draw((6, 10))
        total = self.combined(given, ReduceOp.SUM)
        # The ranks' strides differ, and the columns between stay as they are.
        data = given[self.rank].clone() if self.rank else given[0].t().contiguous().t()
        self.call(dist.all_reduce, data[:, ::2])
        self.expect(data[:, ::2], total[:, ::2])
        self.expect(data[:, 1::2], given[self.rank][:, 1::2])

        parameter = torch.nn.Parameter(given[self.rank].clone().t())
        self.call(dist.broadcast, parameter, self.in_world(0))
        self.expect(parameter.data, given[0].t())
        with torch.inference_mode():
            data = given[self.rank].clone()
            dist.all_reduce(data.t(), ReduceOp.MAX, self.group, async_op=True).wait()
        self.expect(data, self.combined(given, ReduceOp.MAX))

        whole = torch.zeros_like(torch.stack(given))
        whole[self.rank] = given[self.rank]
        self.call(dist.all_gather_into_tensor, whole, whole[self.rank])
        self.expect(whole, torch.stack(given))
        self.call(dist.reduce_scatter, whole[self.rank], [*whole])
        self.expect(whole[self.rank], given[self.rank] * self.size)

        # A loss scaler relies on these arriving.
        for dtype in FLOATS:
            special = [float("inf"), float("nan"), torch.finfo(dtype).max, 1]
            data = torch.tensor(special, dtype=dtype, device=self.device)
            wanted = data * self.size
            self.call(dist.all_reduce, data)
            torch.testing.assert_close(data, wanted, equal_nan=True)

    def objects(self):
        got = [None] * self.size
        dist.all_gather_object(got, "x" * self.rank, self.group)
        assert got == ["x" * rank for rank in range(self.size)], got
        got = [{"from": self.rank}]
        dist.broadcast_object_list(got, self.in_world(0), self.group)
        assert got == [{"from": 0}], got
        dist.barrier(self.group)

    def everything(self):
        self.reductions()
        self.moves()
        self.all_to_all()
        self.awkward_tensors()
        self.objects()
