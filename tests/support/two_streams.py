"""Overlaps that r4d cannot prevent, and must report: threads, graph replays and bare calls."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import r4d


class TwoStreams:
    def __init__(self, me):
        self.me, self.on_cpu = me, me.device.name == "cpu"
        other = me.device if self.on_cpu else type(me.device)(int(me.device.name.split(":")[1]))
        self.streams = [other.stream, me.device.stream]

    def overlap(self, call, check, in_graphs):
        """Rank 0 makes `call` twice at once. Its peers stay away, so neither can end first."""
        device = self.me.device
        # Making a graph may wait for the device, so all are made before any rank launches.
        calls = [device.capture(call) if in_graphs else call for _ in self.streams]
        self.me.barrier()
        if self.me.rank == 0:
            self._at_once(calls)
            with pytest.raises(r4d.Mismatch, match="overlapped another call of this rank"):
                check()
        self.me.barrier()
        if self.me.rank > 0:
            with pytest.raises(r4d.PeerFailed, match=r"two calls of .* overlapped"):
                call(), device.synchronize(), check()

    def _at_once(self, calls):
        def attempt(call):
            with contextlib.suppress(r4d.Mismatch):
                call()

        device = self.me.device
        if self.on_cpu:
            with ThreadPoolExecutor() as threads:
                list(threads.map(attempt, calls))
            return
        # The rank's own stream comes last, and so is its stream again afterwards.
        for device.stream, call in zip(self.streams, calls, strict=True):
            attempt(call)
        for device.stream in self.streams:
            device.synchronize()
