"""Settings and counts as people give them: sensible forms work, and others raise on all ranks."""

import os
import uuid
from datetime import timedelta

import numpy as np
import pytest

import r4d
from comm_fixture import connect
from gate import ends_soon


def alone(**options):
    return r4d.Communicator(0, 1, "cpu", rendezvous=str(uuid.uuid4()), **options)


@pytest.mark.parametrize(
    ("given", "size"),
    [(8e6, 8_000_000), (np.float32(2**20), 2**20), (" 2 MiB ", 2**21), ("512k", 2**19)],
)
def test_sizes(given, size):
    with alone(max_bytes=given) as comm:
        assert comm.workspace_bytes == r4d.workspace_bytes(1, "cpu", size)
    assert r4d.workspace_bytes(8, "cuda", given) == r4d.workspace_bytes(8, "cuda", size)


@pytest.mark.parametrize("given", [timedelta(milliseconds=50), "50 MS", "0.05", np.float32(0.05)])
def test_timeouts(given):
    with ends_soon(r4d.Timeout):
        r4d.Communicator(0, 2, "cpu", rendezvous=str(uuid.uuid4()), timeout=given)


@pytest.mark.parametrize(
    ("text", "milliseconds"),
    [("5s", 5000), (" 1.5 S ", 1500), ("2 Min", 120_000), ("1h", 3_600_000), ("1e3", 1000)],
)
def test_the_timeout_variable_takes_units(cpu, text, milliseconds):
    assert cpu.run(timeout_in_force, 1, R4D_TIMEOUT_MS=text) == [milliseconds]


def timeout_in_force(_):
    return r4d.ar_get_timeout_ms()


def test_exact_as_text():
    for given, is_exact in ("False", False), (" yes ", True):
        with alone(exact=given) as comm:
            multimem = next(row for row in comm.explain("allreduce") if "multimem" in row["name"])
            assert ("exact=0" in multimem["reason"]) == is_exact


def one_rank_errs(me):
    for setting in {"timeout": "soon"}, {"max_bytes": 0.5}, {"exact": "maybe"}:
        words = next(iter(setting)) if me.rank else "rank 1 .*settings is invalid"
        with ends_soon(r4d.InvalidArgument, words):
            connect(me, **setting if me.rank else {"timeout": 10})
    with ends_soon(r4d.InvalidArgument, "rank 1 .*tpu"):
        r4d.Communicator(me.rank, 2, ["cpu", "tpu"][me.rank], exchange=me.exchange, timeout=10)
    for name in "R4D_TIMEOUT_MS", "R4D_DISABLE":
        before = dict(os.environ)
        os.environ.update({name: "5 parsecs"} if me.rank else {})
        with ends_soon(r4d.InvalidArgument, f"rank 1 .*{name}"):
            connect(me)
        os.environ.clear(), os.environ.update(before)


def test_a_bad_setting_on_one_rank_raises_on_all(cpu):
    cpu.run(one_rank_errs, 2)


@pytest.mark.parametrize("name", ["R4D_DISABLE", "R4D_PLATFORM", "R4D_TUNING"])
def test_select_warns_of_a_mistyped_variable(monkeypatch, name):
    monkeypatch.setenv("R4D_PLATFORM", "host")
    monkeypatch.setenv(name, "ye")
    with pytest.warns(RuntimeWarning, match=name):
        assert r4d.select("allreduce", world_size=2) is None


def test_numbers_beyond_64_bits_are_refused_and_not_wrapped(monkeypatch):
    monkeypatch.setenv("R4D_PLATFORM", "host")
    x, wrap = np.zeros(4, np.float32), 2**64
    pointer, _ = r4d.ar_ipc_alloc(2048)
    bare = [1] * 15
    with alone() as comm:
        for call in [
            lambda: comm.all_reduce(*[r4d.Array.at(x.ctypes.data, wrap, "fp32", -1)] * 2),
            lambda: comm.all_reduce(*[r4d.Array.at(x.ctypes.data, (2**32, 2**32), "u8", -1)] * 2),
            lambda: comm.broadcast(r4d.Array.at(x.ctypes.data + wrap, 4, "fp32", -1)),
            lambda: comm.broadcast(r4d.Array(x.ctypes.data, (wrap + 4,), "float32", 4, -1)),
            lambda: comm.register(r4d.Array.at(x.ctypes.data, 2**61 + 1, "fp64", -1)),
            lambda: comm.empty((2**32, 2**32), "u8"),
            lambda: r4d.ar_ipc_free(pointer + wrap),
            *(
                lambda k=k: r4d.ar_oneshot_2rank_exact(*bare[:k], wrap + 1, *bare[k + 1 :])
                for k in range(15)
            ),
        ]:
            with pytest.raises(r4d.InvalidArgument, match="does not fit 64 bits"):
                call()
    r4d.ar_ipc_free(np.uint64(pointer))


def test_a_masked_array_is_refused():
    with alone() as comm, pytest.raises(r4d.InvalidArgument, match="MaskedArray"):
        comm.all_reduce(np.ma.masked_array([1.0, 2.0], [True, False]))
