"""gRPC's Python library, with no token, asks a coordinator that has one."""

import os
import re
import tempfile
import unittest
from pathlib import Path

import grpc
from program import LOCKSTEP, TIMEOUT, started, wait_for

# HealthCheckResponse, whose field 1 is the status.
SERVING = b"\x08\x01"
NOT_SERVING = b"\x08\x02"


def request(service: str) -> bytes:
    return bytes([0x0A, len(service)]) + service.encode()


class Health(unittest.TestCase):
    def setUp(self) -> None:
        log = Path(self.enterContext(tempfile.TemporaryDirectory())) / "log"
        self.coordinator = self.enterContext(
            started(
                [LOCKSTEP, "coordinator", "--listen", "127.0.0.1:0"],
                log,
                env=os.environ | {"LOCKSTEP_TOKEN": "known only to the coordinator"},
            )
        )
        address = wait_for(lambda: re.search(r"Listening on (\S+)\n", log.read_text()))[1]
        options = [("grpc.enable_http_proxy", 0)]
        self.channel = self.enterContext(grpc.insecure_channel(address, options))

    def assert_refused(self, method: str, message: bytes, code: grpc.StatusCode) -> None:
        with self.assertRaises(grpc.RpcError) as refusal:
            self.channel.unary_unary(method)(message, timeout=TIMEOUT)
        self.assertEqual(refusal.exception.code(), code)

    def test_check(self) -> None:
        method = "/grpc.health.v1.Health/Check"
        for service in ["", "lockstep.v1.Coordinator"]:
            reply = self.channel.unary_unary(method)(request(service), timeout=TIMEOUT)
            self.assertEqual(reply, SERVING)
        self.assert_refused(method, request("another"), grpc.StatusCode.NOT_FOUND)

    def test_the_rest_still_needs_the_token(self) -> None:
        self.assert_refused("/lockstep.v1.Coordinator/Status", b"", grpc.StatusCode.UNAUTHENTICATED)

    def test_a_watcher_does_not_keep_it_from_stopping(self) -> None:
        watch = self.channel.unary_stream("/grpc.health.v1.Health/Watch")
        replies = watch(request(""), timeout=TIMEOUT)
        self.assertEqual(next(replies), SERVING)
        self.coordinator.terminate()
        self.assertEqual(self.coordinator.wait(TIMEOUT / 2), 0)
        try:
            self.assertEqual(next(replies), NOT_SERVING)
        except grpc.RpcError as end:  # On a busy machine the connection may close first.
            self.assertIn(end.code(), [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED])
