"""Runs a function on several ranks of torch.distributed, each in a process of its own."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import unittest
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

SECONDS = 240
SCRIPTS = Path(__file__).with_name("scripts")
# Gloo's destructor can deadlock with its own threads, so its groups stay until the process ends.
KEPT_GROUPS = []

if "LOCKSTEP_PROGRAM" in os.environ:  # Otherwise the wheel's entry point must do this.
    import lockstep.distributed  # noqa: F401

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.fsdp"])


@dataclass
class Outcome:
    value: object = None
    error: str = ""  # The last lines of a traceback.
    printed: str = ""  # On standard error.


def _be_rank(function, arguments, variables, namespace, file):
    os.environ.update(variables)
    os.dup2(os.open(f"{file}.log", os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(2, 1)
    faulthandler.dump_traceback_later(SECONDS - 20, file=2)
    if namespace:
        assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), 0) == 0
    torch.set_num_threads(1)
    try:
        outcome = Outcome(function(*arguments))
        if dist.is_initialized():
            dist.destroy_process_group()
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(error="".join(traceback.format_exception_only(error)))
    Path(file).write_bytes(pickle.dumps(outcome))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def attempt(size, function, *arguments, hosts=None, **variables):
    """Gives each rank's Outcome. The ranks take turns among `hosts`."""
    with tempfile.TemporaryDirectory() as folder:
        variables |= {
            "MASTER_ADDR": "10.77.0.1" if hosts else "127.0.0.1",
            "MASTER_PORT": str(_free_port()),
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "GLOO_SOCKET_IFNAME": "lo",
            "SHARED_FOLDER": folder,
        }
        files, processes = [Path(folder, str(rank)) for rank in range(size)], []
        for rank, file in enumerate(files):
            own = variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            given = function, arguments, own, hosts and hosts[rank % len(hosts)], file
            processes.append(CONTEXT.Process(target=_be_rank, args=given))
            processes[-1].start()
        deadline, outcomes = time.monotonic() + SECONDS, []
        for process, file in zip(processes, files, strict=True):
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()
            ended = Outcome(error=f"ended with {process.exitcode}")
            outcomes.append(pickle.loads(file.read_bytes()) if process.exitcode == 0 else ended)
            outcomes[-1].printed = file.with_suffix(".log").read_text()
        return outcomes


def run(*arguments, **keywords):
    """Like `attempt`, but all ranks must succeed."""
    outcomes = attempt(*arguments, **keywords)
    assert not any(o.error for o in outcomes), "\n".join(o.printed + o.error for o in outcomes)
    return outcomes


def join(seconds=60):
    """Gives the rank and the number of ranks."""
    dist.init_process_group("lockstep", timeout=timedelta(seconds=seconds))
    return dist.get_rank(), dist.get_world_size()


def script(name, *arguments):
    """Runs one of SCRIPTS, and gives its `weights`."""
    sys.argv = [str(SCRIPTS / name), *arguments]
    destroy = dist.destroy_process_group

    def keep_and_destroy():
        KEPT_GROUPS.append(dist.group.WORLD)
        destroy()

    with mock.patch.object(dist, "destroy_process_group", keep_and_destroy):
        return runpy.run_path(sys.argv[0], run_name="__main__").get("weights")


@contextlib.contextmanager
def two_hosts():
    """Gives the names of two network namespaces, with a cable between them."""
    names = [f"lockstep-{os.getpid()}-{letter}" for letter in "ab"]

    def ip(text):
        subprocess.run(["ip", *text.split()], check=True, capture_output=True)

    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            raise unittest.SkipTest("network namespaces need root and `ip`") from None
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
