"""Checks the wrapper around NCCL. Gloo stands in for that, unless LOCKSTEP_TEST_DEVICE is cuda."""

import os
import unittest
from datetime import timedelta

import ranks
import torch
import torch.distributed as dist
from every_collective import Checker

DEVICE = os.environ.get("LOCKSTEP_TEST_DEVICE", "cpu")


class Gloo:
    """It can spoil the results at the given ones of its calls, which count from 1."""

    def __init__(self, store, rank, size, spoil, calls):
        self.inner = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=30))
        ranks.KEPT_GROUPS.append(self.inner)
        self.spoil, self.bad_calls, self.calls = spoil, calls, 0

    def __getattr__(self, name):
        method = getattr(self.inner, name)
        if name in ("abort", "shutdown"):
            return method

        def call(result, *arguments):
            on_host = [t.cpu() if torch.is_tensor(t) else t for t in arguments]
            result = result[0] if (is_listed := isinstance(result, list)) else result
            copy = result.cpu()
            method([copy] if is_listed else copy, *on_host).wait()
            self.calls += 1
            if self.calls in self.bad_calls:
                self.spoil(copy)
            result.copy_(copy)
            return self

        return call

    def wait(self):
        pass


def nudge(result):
    result[len(result) // 2] += 1


def fail(result):
    raise RuntimeError("the cable\nfell out")


def join(spoil=None, calls=(), with_nccl=False, victims=(1,)):
    from lockstep.distributed import carrier

    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    calls = calls if int(os.environ["RANK"]) in victims else ()
    if not with_nccl:
        carrier.BACKENDS[DEVICE] = "gloo", lambda *given: Gloo(*given[:3], spoil, calls)
    ranks.join()


def call_everything(with_nccl):
    join(with_nccl=with_nccl)
    Checker(DEVICE).everything()


def call_one(name, spoil, calls):
    join(spoil, calls)
    checker = Checker(DEVICE)
    for _ in range(4):
        given = checker.draw((checker.size, 70_000), torch.bfloat16)
        own = given[checker.rank].clone()
        got, wanted = torch.zeros_like(own), checker.combined(given, dist.ReduceOp.SUM)
        if name == "all_reduce":
            dist.all_reduce(got := own)
        elif name == "reduce_scatter":
            dist.reduce_scatter_tensor(got := got[0], own)
            wanted = wanted[checker.rank]
        elif name == "broadcast":
            dist.broadcast(got := own, 0)
            wanted = given[0]
        elif name == "all_gather":
            dist.all_gather_into_tensor(got, own[0])
            wanted = torch.stack([each[0] for each in given])
        else:
            dist.all_to_all_single(got, own)
            wanted = torch.stack([each[checker.rank] for each in given])
        checker.expect(got, wanted)


def swap_blocks(result):
    result[:8192] = result[:8192].roll(4096)


def flip_sign(result):
    result[7] ^= 128


def zero(result):
    result.zero_()


def call_with_trap(name, spoil):
    """Each is a fault that a simpler check, or a second attempt from a spoiled input, lets pass."""
    join(spoil, [LINK_CHECK_CALLS + 1], victims=(0, 1, 2) if name == "root" else (1, 2))
    checker = Checker(DEVICE)
    given = checker.draw((4096,), torch.float64)
    if name == "round":
        given = [torch.full((4,), 2.0, dtype=torch.float64, device=DEVICE)] * 3
    data, wanted = given[checker.rank].clone(), given[0]
    if name == "infinite":
        given[0][5] = torch.inf
        data, wanted = given[checker.rank].float(), sum(given).float()
        dist.all_reduce(data)
    elif name == "in place":
        wanted = torch.stack(given)
        data = wanted * (torch.arange(3, device=DEVICE) == checker.rank)[:, None]
        dist.all_gather_into_tensor(data.view(-1), data[checker.rank])
    else:
        dist.broadcast(data, 0)
    checker.expect(data, wanted)


def train(with_nccl):
    """Gives the weights under DDP, and those of one process that takes all ranks' batches."""
    join(with_nccl=with_nccl)
    rank, size, results = dist.get_rank(), dist.get_world_size(), []
    for is_parallel in (True, False):
        torch.manual_seed(0)
        layers = torch.nn.Linear(300, 900), torch.nn.Tanh(), torch.nn.Linear(900, 1)
        model = net = torch.nn.Sequential(*layers).to(DEVICE)
        if is_parallel:
            model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.5)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for batches in torch.randn(6, size, 8, 300).to(DEVICE):
            model(batches[rank] if is_parallel else batches).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append([parameter.detach().cpu() for parameter in net.parameters()])
    return results


LINK_CHECK_CALLS = 9


class CarrierCheck(unittest.TestCase):
    def test_every_collective_is_right_and_raises_no_alarm(self):
        printed = ranks.run(3, call_everything, False)[0].printed
        self.assertNotIn("now using", printed)
        self.assertNotIn("try again", printed)

    def test_a_wrong_result_is_done_again_and_a_second_ends_its_use(self):
        # The first fault brings a second link check.
        bad_calls = LINK_CHECK_CALLS + 2, 2 * LINK_CHECK_CALLS + 4
        for name in ("all_reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all"):
            with self.subTest(name):
                printed = ranks.run(2, call_one, name, nudge, bad_calls)[0].printed
                cause = "came out wrong on rank 1" if "reduce" in name else "match its checksum"
                self.assertIn(f"{cause}; the ranks check their links and try again", printed)
                self.assertIn("host (staged through host memory) takes over from gloo", printed)

    def test_subtle_faults_are_found_too(self):
        cases = [("plain", swap_blocks), ("plain", flip_sign)]
        for name, spoil in cases + [(n, zero) for n in ("round", "infinite", "in place", "root")]:
            with self.subTest(name=name, spoil=spoil.__name__):
                self.assertIn("try again", ranks.run(3, call_with_trap, name, spoil)[0].printed)

    def test_an_error_of_the_back_end_is_outlived(self):
        printed = ranks.run(2, call_one, "all_reduce", fail, [LINK_CHECK_CALLS + 2])[0].printed
        self.assertIn("gloo failed on rank 1: the cable fell out", printed)
        self.assertIn("now using host", printed)

    def test_a_link_that_delivers_zeros_is_named(self):
        for when in ("", ",step=9"):
            drill = f"zero-link:from=2,to=0,path=gloo{when}"
            first = ranks.run(3, train, False, LOCKSTEP_DRILL=drill)[0]
            self.assertRegex(first.printed, r"gloo failed .* from rank 2 .* to rank 0 .* as zeros")
            torch.testing.assert_close(*first.value)

    @unittest.skipUnless(DEVICE == "cuda", "it needs a GPU")
    def test_nccl_carries_everything(self):
        size = min(torch.cuda.device_count(), 3)
        self.assertNotIn("now using", ranks.run(size, call_everything, True)[0].printed)
        torch.testing.assert_close(*ranks.run(size, train, True)[0].value)

    @unittest.skipUnless(DEVICE == "cuda", "it needs a GPU")
    def test_ranks_that_share_a_gpu_go_through_the_host(self):
        first = ranks.run(2, train, True, CUDA_VISIBLE_DEVICES="0")[0]
        self.assertIn("now using host", first.printed)
        torch.testing.assert_close(*first.value)
