"""Checks the back end "lockstep" of torch.distributed, on the host."""

import functools
import os
import re
import signal
import subprocess
import sys
import time
import unittest

import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from every_collective import Checker


def call_everything():
    ranks.join()
    Checker("cpu").everything()


def call_in_subgroups():
    rank, _ = ranks.join()
    ends, first_two = dist.new_group([0, 2]), dist.new_group([0, 1])
    if rank != 1:
        Checker("cpu", ends).moves()
    if rank != 2:
        Checker("cpu", first_two).reductions()


def call_out_of_order():
    """This would deadlock if asynchronous work were done in the call."""
    rank, _ = ranks.join()
    groups, tensors = [dist.new_group(), dist.new_group()], [torch.ones(3), torch.ones(9)]
    order = [rank, 1 - rank]
    works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]
    assert [work.get_future().wait()[0].sum() for work in works] == [6 + 12 * i for i in order]
    assert all(work.is_completed() for work in works)


def call_in_other_ways():
    rank, _ = ranks.join()
    group, data = dist.group.WORLD, torch.tensor([rank + 1.0])
    group.broadcast(data, 1).wait()
    assert data == 2
    group.allreduce(data := torch.tensor(rank), op=dist.ReduceOp.MAX).wait()
    assert data == 1
    group.allgather(parts := [torch.zeros(2), torch.zeros(2)], torch.full((2,), rank + 0.0)).wait()
    assert torch.cat(parts).tolist() == [0, 0, 1, 1]
    group.barrier().wait()

    dist.all_reduce(data := functional.all_reduce(torch.ones(3), "sum", group))
    assert data.tolist() == [4, 4, 4]
    with torch.autocast("cpu", torch.bfloat16):
        dist.all_reduce(data := torch.tensor([rank], dtype=torch.float16), dist.ReduceOp.MAX)
    assert data == 1

    time.sleep(0.2 * rank)  # Rank 0's callback is thus in place before its work ends.
    first, second = (dist.all_reduce(data, async_op=True) for _ in range(2))
    first.get_future().then(lambda _: second.wait()).wait()
    assert data == 4


def interrupt_a_repair():
    rank, _ = ranks.join()
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    time.sleep(0.5 * rank)
    dist.barrier()
    time.sleep(1)


def join_twice():
    """The second group finds the keys of the first in the store."""
    for attempt in range(2):
        store = dist.FileStore(f"{os.environ['SHARED_FOLDER']}/store", -1)
        rank = int(os.environ["RANK"])
        time.sleep(0.3 * attempt * (rank == 0))
        dist.init_process_group("lockstep", store=store, rank=rank, world_size=2)
        Checker("cpu").objects()
        dist.destroy_process_group()


def gather_refusals():
    _, size = ranks.join()
    data, messages = torch.ones(4), []
    for call in (
        lambda: dist.send(data, 1 - dist.get_rank()),
        lambda: dist.all_reduce(data.to_sparse()),
        lambda: dist.all_reduce(data.int(), dist.ReduceOp.AVG),
        lambda: dist.all_reduce(data.to("meta")),
        lambda: dist.all_gather([torch.ones(3)] * size, data),
        lambda: dist.all_to_all_single(torch.ones(4), data, [1, 1], [2, 2]),
    ):
        try:
            call()
        except (NotImplementedError, ValueError) as error:
            messages.append(str(error))
    Checker("cpu").objects()
    return messages


def call_unlike(use):
    rank, _ = ranks.join()
    op = dist.ReduceOp.MAX if rank else dist.ReduceOp.MIN
    work = dist.all_reduce(torch.ones(4), op, async_op=use != "plain")
    if use == "wait":
        work.wait()
    elif use == "future":
        work.get_future().then(lambda future: future.value()).wait()
    while use == "poll" and not work.is_completed():
        time.sleep(0.01)
    if use == "unseen":
        dist.destroy_process_group()
    os._exit(3)


def lose_rank_1(how):
    rank, _ = ranks.join(seconds=6 if how == signal.SIGSTOP else 60)
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        os.kill(os.getpid(), how)
    try:
        dist.barrier()
    finally:
        if how == signal.SIGSTOP and rank == 0:
            time.sleep(3)  # The other rank may have come later.
            os.kill(pids[1], signal.SIGKILL)


def join_with_tokens(*tokens):
    os.environ["LOCKSTEP_TOKEN"] = tokens[int(os.environ["RANK"])]
    ranks.join()
    Checker("cpu").objects()


@functools.cache
def with_gloo(name, size):
    return [outcome.value for outcome in ranks.run(size, ranks.script, name, "gloo")]


@functools.cache
def undisturbed(size):
    return ranks.run(size, ranks.script, "troubles.py", "none")[0].value


def place_of(comment):
    lines = (ranks.SCRIPTS / "troubles.py").read_text().splitlines()
    return rf"\S*troubles.py:{1 + next(i for i, line in enumerate(lines) if comment in line)}\b"


class CollectivesCheck(unittest.TestCase):
    def test_every_collective_is_right(self):
        for size in (1, 2, 3):
            with self.subTest(size):
                self.assertNotIn("try again", ranks.run(size, call_everything)[0].printed)

    def test_every_collective_is_right_between_machines(self):
        with ranks.two_hosts() as hosts:
            ranks.run(3, call_everything, hosts=hosts, LOCKSTEP_TOKEN="a word")

    def test_subgroups_have_their_own_links(self):
        drill = "zero-link:from=2,to=0,step=3"
        printed = ranks.run(3, call_in_subgroups, LOCKSTEP_DRILL=drill)[0].printed
        self.assertRegex(printed, r"ranks \[0, 2\].* from rank 1 .*to rank 0 .* now using tcp")

    def test_work_is_asynchronous(self):
        ranks.run(2, call_out_of_order)

    def test_it_can_be_called_in_all_of_pytorchs_ways(self):
        ranks.run(2, call_in_other_ways)

    def test_it_can_be_imported_before_pytorch(self):
        code = "import lockstep.distributed, torch.distributed as d; print(d.Backend.backend_list)"
        names = subprocess.check_output([sys.executable, "-B", "-c", code], text=True)
        self.assertEqual(names.count("lockstep"), 1)

    def test_a_store_can_serve_again(self):
        ranks.run(2, join_twice)

    def test_what_it_lacks_is_refused_by_name(self):
        messages = ranks.run(2, gather_refusals)[0].value
        causes = "no send", "sparse_coo", "AVG of torch.int32", "no memory", "4 elements", "split 4"
        for message, cause in zip(messages, causes, strict=True):
            self.assertIn(cause, message)

    def test_ranks_need_the_same_token(self):
        for tokens in (("one", "other"), ("one", "")):
            for outcome in ranks.attempt(2, join_with_tokens, *tokens):
                self.assertIn("LOCKSTEP_TOKEN differs between rank", outcome.error)


class ScriptsCheck(unittest.TestCase):
    def expect_gloos_weights(self, name, size, **options):
        outcomes = ranks.run(size, ranks.script, name, "lockstep", **options)
        for outcome, expected in zip(outcomes, with_gloo(name, size), strict=True):
            for case, weights in expected.items():
                with self.subTest(name=name, size=size, case=case):
                    # Gloo rounds a 16-bit sum after each addition, which shows from three ranks on.
                    limit = 1e-5 if "16" not in case else 2e-2 if size > 2 else 0
                    torch.testing.assert_close(
                        outcome.value[case], weights, rtol=limit, atol=limit / 10
                    )

    def test_scripts_give_gloos_weights(self):
        for name in ("ddp.py", "fsdp.py", "trainer.py"):
            for size in (2, 3):
                self.expect_gloos_weights(name, size)

    def test_scripts_give_gloos_weights_between_machines(self):
        with ranks.two_hosts() as hosts:
            for name in ("ddp.py", "fsdp.py", "trainer.py"):
                self.expect_gloos_weights(name, 3, hosts=hosts)


class TroublesCheck(unittest.TestCase):
    def drill(self, drill):
        outcomes = ranks.run(3, ranks.script, "troubles.py", "none", LOCKSTEP_DRILL=drill)
        for outcome in outcomes:
            torch.testing.assert_close(outcome.value, undisturbed(3))
        return outcomes[0].printed

    def test_a_link_that_delivers_zeros_is_named_and_avoided(self):
        for when in ("", ",step=9"):
            printed = self.drill("zero-link:from=2,to=1" + when)
            self.assertRegex(
                printed, r"host failed its check: .*from rank 2 .*to rank 1 .*using tcp"
            )

    def test_a_passing_fault_changes_nothing(self):
        self.assertIn("try again", self.drill("flip-link:from=0,to=1,step=9,transfer=4"))

    def test_no_good_path_is_an_error(self):
        drill = "zero-link:from=0,to=1,step=9,path=all"
        for outcome in ranks.attempt(2, ranks.script, "troubles.py", "none", LOCKSTEP_DRILL=drill):
            self.assertRegex(outcome.error, "from rank 0 .*to rank 1 .*no other communicator")

    def test_a_bad_drill_is_refused(self):
        for drill, cause in (
            ("zero-link:from=0,to=5", "'to'"),
            ("flip-weight:rank=0,step=1", "trainer"),
        ):
            error = ranks.attempt(2, ranks.join, LOCKSTEP_DRILL=drill)[0].error
            self.assertRegex(error, f"LOCKSTEP_DRILL={drill}: .*{cause}")

    def test_evaluating_on_rank_0_alone_names_both_calls(self):
        for outcome in ranks.attempt(3, ranks.script, "troubles.py", "evaluates alone"):
            self.assertRegex(
                outcome.error,
                rf"different collectives\s+rank 0 is in all_reduce \(SUM\) of 1 float32 at "
                rf"{place_of('Of the evaluation')}\s+each of ranks 1, 2 is in all_reduce \(SUM\) "
                rf"of [\d,]+ float32 at {place_of('Of the step')}",
            )

    def test_evaluating_after_the_others_have_ended_is_an_error(self):
        first, second = ranks.attempt(2, ranks.script, "troubles.py", "evaluates last")
        self.assertRegex(first.error, f"rank 1, which has ended.*{place_of('Of the evaluation')}")
        self.assertEqual(second.error, "")

    def test_a_rank_that_never_calls_is_named_with_its_line(self):
        for outcome in ranks.attempt(3, ranks.script, "troubles.py", "stuck"):
            self.assertRegex(outcome.error, "has waited 6 s")
            self.assertRegex(
                outcome.error, f"ranks 0, 2 is in all_reduce.* at {place_of('Of the step')}"
            )
            self.assertRegex(outcome.error, f"rank 1 is in no collective.* at {place_of('Stuck')}")

    def test_a_killed_or_frozen_rank_is_named(self):
        for how, cause in (signal.SIGKILL, "connection to rank 1"), (signal.SIGSTOP, "from rank 1"):
            for outcome in ranks.attempt(3, lose_rank_1, how)[::2]:
                self.assertRegex(outcome.error, rf"{cause}\b.* is in barrier")

    def test_an_error_reaches_the_script_however_it_waits(self):
        for use in ("plain", "wait", "future", "poll", "unseen"):
            with self.subTest(use):
                for outcome in ranks.attempt(2, call_unlike, use):
                    self.assertRegex(outcome.error, r"(?s)rank 0 .*\(MIN\).*rank 1 .*\(MAX\)")

    def test_a_signals_exception_outlives_a_repair(self):
        drill = "zero-link:from=1,to=0,step=1"
        outcome = ranks.attempt(2, interrupt_a_repair, LOCKSTEP_DRILL=drill)[0]
        self.assertIn("ZeroDivisionError", outcome.error)

    def test_the_summary_tells_waiting_from_transfers(self):
        printed = ranks.run(2, ranks.script, "troubles.py", "late")[0].printed
        found = re.search(
            r"spent (\S+) s waiting .* and (\S+) s on transfers.* rank (\d) kept", printed
        )
        self.assertGreater(float(found[1]), float(found[2]), printed)
        self.assertEqual(found[3], "1")
