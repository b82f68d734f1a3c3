"""Times a job's steps in Lockstep and in each variant of PyTorch, by turns."""

import os
from collections import defaultdict
from contextlib import ExitStack, closing
from statistics import fmean, median

from bench_jobs import Job
from bench_report import Report, figure, progress, spread, table
from bench_rig import OURS, Peak, Rig
from bench_training import CHECK_PERIOD, Effort, Launch, Timing, first_weights, make_plan
from ddp_peer import DdpPeer
from ddp_variants import variant_name, variants
from runs import is_sharded
from total_memory import available_mib

HOPELESS = 1.2  # A variant that takes this many times as long as the fastest is not run again.
MEMORY_MARGIN = 1.3
UNSHARDED = f"{OURS}, unsharded"
HEADS = ["Job", "Trainer", "Runs", "ms a step (range)", "Speed", "Of the peak"]
HEADS += ["Total MiB", "Launch, s", "Loss, first → later"]
SIZE_HEADS = ["Job", "GFLOP a step", "ms at the peak", "Lockstep's steps in a run"]
SIZE_HEADS += ["Audit and snapshot, of its time"]


class Contest:
    """One job at one precision."""

    def __init__(self, rig: Rig, job: Job, precision: str, effort: Effort) -> None:
        self.rig, self.precision, self.effort = rig, precision, effort
        self.job = job.changed({"train.precision": precision})
        self.title = f"{job.name} in {precision}"
        self.plans = {
            name: make_plan(rig, program, self.job, effort)
            for name, program in rig.programs.items()
        }
        self.programs = rig.programs | {UNSHARDED: rig.programs[OURS]}
        if is_sharded(self.plans[OURS].resolved):
            whole = self.job.changed({"train.shard": False})
            self.plans[UNSHARDED] = make_plan(rig, self.programs[UNSHARDED], whole, effort)
        self.launches: dict[str, Launch] = {name: plan.launch for name, plan in self.plans.items()}
        self.timings: dict[str, list[Timing]] = defaultdict(list)
        self.peers: dict[str, DdpPeer] = {}  # Those that are still in the running.
        self.peaks: list[Peak] = []
        self.flops = 0.0

    def hold(self) -> None:
        resolved = self.plans[OURS].resolved
        resolved["model"]["weights"] = str(first_weights(self.rig, self.plans[OURS]))
        precision = resolved["train"]["precision"] = self.rig.choose_peer_precision(self.precision)
        suffix = "" if precision == self.precision else f", in {precision}"
        with ExitStack() as stack:
            for variant in variants(resolved):
                peer = DdpPeer(self.rig, resolved, variant, self.job.ranks)
                self.peers[variant_name(variant) + suffix] = stack.enter_context(closing(peer))
            for number in range(1, self.effort.rounds + 1):
                self.peaks.append(self.rig.measure_peak(self.precision))
                for name in [*self.plans, *self.peers]:
                    if name in self.plans or name in self.peers:
                        timing = self.run(name)
                        self.timings[name].append(timing)
                        ms = figure(timing.step_ms)
                        progress(f"{self.title}, round {number}: {name}: {ms} ms")
                        self.drop_hopeless_peers()

    def run(self, name: str) -> Timing:
        if name in self.plans:
            self.make_room()
            return self.plans[name].run(self.rig, self.programs[name])
        peer = self.peers[name]
        if not peer.ranks:
            self.make_room()
            self.launches.setdefault(name, peer.start())
        timing = peer.run(self.effort)
        self.flops = self.flops or peer.count_flops()
        return timing

    def timed_peers(self) -> list[str]:
        """The slowest first."""
        names = [name for name in self.timings if name not in self.plans]
        return sorted(names, key=self.step_ms, reverse=True)

    def make_room(self) -> None:
        """Ends waiting peers until another contender fits. They start again at their next turn."""
        needed = MEMORY_MARGIN * max(launch.total_mib for launch in self.launches.values())
        for name in self.timed_peers():
            if name in self.peers and available_mib() < needed:
                self.peers[name].close()

    def drop_hopeless_peers(self) -> None:
        """By its best run, so that a variant is not dropped for a later disturbance."""
        for name in self.timed_peers():
            limit = HOPELESS * self.step_ms(self.best_peer)
            if name in self.peers and min(self.times(name)) > limit:
                self.peers.pop(name).close()

    @property
    def best_peer(self) -> str:
        return self.timed_peers()[-1]

    def times(self, name: str) -> list[float]:
        return [timing.step_ms for timing in self.timings[name]]

    def step_ms(self, name: str) -> float:
        return median(self.times(name))

    def speed(self, name: str) -> float:
        return self.step_ms(self.best_peer) / self.step_ms(name)

    def floor_ms(self) -> float:
        cores = min(self.job.ranks, len(os.sched_getaffinity(0)))
        return self.flops / (cores * median(peak.two_cores for peak in self.peaks) / 2) / 1e6

    def row(self, name: str) -> list[str]:
        # All contenders' losses are given for the same steps.
        steps = min(len(timings[0].losses) for timings in self.timings.values())
        losses = self.timings[name][0].losses[:steps]
        return [
            self.job.name if name == OURS else "",
            name,
            str(len(self.timings[name])),
            spread(self.times(name)),
            f"{self.speed(name):.2f}×",
            f"{self.floor_ms() / self.step_ms(name):.0%}",
            f"{self.launches[name].total_mib:.0f}",
            figure(self.launches[name].seconds),
            f"{losses[0]:.3f} → {fmean(losses[-max(1, steps // 4) :]):.3f}",
        ]

    def size_row(self) -> list[str]:
        checks = median(timing.checks_ms / timing.step_ms for timing in self.timings[OURS])
        work = [figure(self.flops / 1e9), figure(self.floor_ms())]
        return [self.job.name, *work, str(self.plans[OURS].steps), f"{checks:.1%}"]

    def add_targets(self, report: Report) -> None:
        target = self.job.speed_targets.get((self.precision, self.peaks[0].instructions))
        if target is None:
            return
        speed = self.speed(OURS)
        ours, theirs = (figure(self.step_ms(name)) for name in (OURS, self.best_peer))
        measured = f"{speed:.2f}×: {ours} ms beside {theirs} ({self.best_peer})"
        report.add_target(f"{self.title}: step", measured, f"{target:g}×", speed >= target)
        mib = self.launches[OURS].total_mib
        least = min(self.launches[name].total_mib for name in self.timed_peers())
        most = self.job.memory_target * least
        limit = f"{most:.0f} MiB, {self.job.memory_target:.0%} of the least of any DDP"
        report.add_target(f"{self.title}: memory", f"{mib:.0f} MiB", limit, mib <= most)


def measure_steps(
    rig: Rig, report: Report, title: str, jobs: list[Job], precision: str, effort: Effort
) -> None:
    """The jobs have the same number of ranks."""
    contests: list[Contest] = []
    try:
        for job in jobs:
            contest = Contest(rig, job, precision, effort)
            contest.hold()
            contest.add_targets(report)
            contests.append(contest)
    finally:  # A job that fails does not take the finished ones with it.
        if contests:
            report.add_section(
                f"{title} in {precision}",
                f"On {jobs[0].ranks} ranks with 1 thread each. Lockstep's time includes its default"
                f" checks, with an audit and a snapshot every {CHECK_PERIOD} steps. Speed is beside"
                " the fastest variant of PyTorch. A variant with fewer runs took over"
                f" {HOPELESS} times as long as that one, and was dropped. Memory is the peak of all"
                " of a trainer's processes together.",
                table(HEADS, [c.row(name) for c in contests for name in c.timings]),
                table(SIZE_HEADS, [contest.size_row() for contest in contests]),
            )
