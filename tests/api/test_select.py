"""`select` and its relatives."""

import subprocess
import sys

import numpy as np
import pytest

import r4d

TWO, THREE = "ar_oneshot_2rank_exact", "ar_oneshot_3rank_exact"


@pytest.fixture(autouse=True)
def host_platform(monkeypatch):
    monkeypatch.setenv("R4D_PLATFORM", " Host ")


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ({"world_size": 2}, TWO),
        ({"world_size": 3, "dtype": "fp32", "numel": 0, "exact": True, "comm": 0}, THREE),
        ({"world_size": np.int64(2), "numel": None, "colour": object(), "min_abi": 1}, TWO),
        ({" World_Size ": "2", "reduce": "ReduceOp.SUM", "exact": "True"}, TWO),
        ({}, None),
        *(({"world_size": world}, None) for world in (-1, 0, 1, 4, 2**70, "two", 2.5, [2])),
        ({"world_size": 3, "exact": 0}, None),
        ({"world_size": 2, "dtype": "int32"}, None),
        ({"world_size": 2, "dtype": "fp8\0\udc80"}, None),
        ({"world_size": 2, "reduce": "max"}, None),
        ({"world_size": 2, "numel": -1}, None),
        ({"world_size": 2, "numel": 2**37 - 1}, TWO),
        ({"world_size": 2, "numel": 2**37}, None),
        ({"world_size": 2, "numel": 2**64 + 8}, None),
        ({"world_size": 2, "min_abi": r4d.abi_version() + 1}, None),
    ],
)
def test_bare_answers(query, answer):
    assert r4d.select("allreduce", **query) == answer
    verdicts = r4d.explain("allreduce", **query)
    assert [row["name"] for row in verdicts if row["ok"]] == [answer] * bool(answer)
    assert all(row["ok"] != bool(row["reason"]) for row in verdicts)


@pytest.mark.parametrize(
    "dtype", ["BF16", " torch.bfloat16 ", "half", "Float32", np.float16, np.dtype("float32"), 1]
)
def test_dtype_spellings(dtype):
    assert r4d.select("All_Reduce", world_size=2, dtype=dtype) == TWO


@pytest.mark.parametrize("op", ["attention", "", None, 7, "allreduce\0"])
def test_an_unknown_op(op):
    assert r4d.select(op, world_size=2) is None
    assert r4d.explain(op, world_size=2) == []


def test_explain_names_the_first_constraint_that_failed():
    reasons = {v["name"]: v["reason"] for v in r4d.explain("allreduce", world_size=3, dtype="i8")}
    assert reasons[TWO] == "needs world_size 2, not 3"
    assert reasons[THREE] == "needs dtype bf16, fp16 or fp32, not i8"


def test_every_kernel_is_a_function_in_python():
    rows = r4d.kernels()
    assert {TWO, THREE} <= {row["name"] for row in rows}
    for row in rows:
        assert list(row) == ["name", "family", "op", "computes", "shape", "dtypes", "constraints"]
        assert all(row.values())
        assert callable(getattr(r4d, row["name"]))


def test_selections_count_distinct_questions_and_stay_bounded():
    for numel in range(1000):
        r4d.select("allreduce", world_size=2, numel=numel)
    r4d.select("allreduce", numel=999, world_size=2)
    r4d.select("allreduce", world_size=9, dtype="fp16")
    *earlier, repeated, refused = r4d.selections()
    assert len(earlier) == 254
    query = {"numel": 999, "world_size": 2}
    assert repeated == {"op": "allreduce", "query": query, "kernel": TWO, "reason": "", "count": 2}
    assert refused["kernel"] is None
    assert "not 9" in refused["reason"]


def test_a_misspelt_platform_serves_nothing_and_says_so(monkeypatch):
    monkeypatch.setenv("R4D_PLATFORM", "hots")
    assert r4d.select("allreduce", world_size=2) is None
    assert "R4D_PLATFORM" in r4d.selections()[-1]["reason"]


def test_the_cpu_platform_never_serves_unasked(monkeypatch, gpu_present):
    if gpu_present:
        pytest.skip("needs a machine without a GPU")
    monkeypatch.delenv("R4D_PLATFORM")
    assert r4d.select("allreduce", world_size=2) is None
    assert "no usable GPU" in r4d.selections()[-1]["reason"]
    with pytest.raises(r4d.Unsupported, match="no usable GPU"):
        r4d.ar_ipc_alloc(4096)


@pytest.mark.gpu
@pytest.mark.nvidia
def test_select_starts_the_driver_but_makes_no_context(monkeypatch):
    monkeypatch.delenv("R4D_PLATFORM")
    script = f"""
import ctypes, os, r4d
from r4d.testing.device import cuda
r4d.abi_version(), r4d.kernels()
assert "libcuda" not in open("/proc/self/maps").read()
assert r4d.select("allreduce", world_size=2) == "{TWO}"
active = ctypes.c_int(1)
cuda("cuDevicePrimaryCtxGetState", 0, ctypes.byref(ctypes.c_int()), ctypes.byref(active))
assert not active.value
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hidden = "import r4d; assert r4d.select('allreduce', world_size=2) is None"
    subprocess.run([sys.executable, "-c", hidden], check=True)
