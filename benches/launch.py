"""The host time of a launch from C: a bare entry's, and the driver's for an empty kernel."""

import ctypes
import math

import torch

from r4d.testing.timing import Workload

from . import kernels
from .cases import Case
from .contenders import BARE_DTYPES, Bare, Contender
from .repeat import r4d_function, repeated

# A sample's launches must fit in the GPU's queue, or they would wait for the GPU.
_LAUNCHES = 50
# The empty kernel's one argument, and the list of argument addresses that cuLaunchKernel takes.
_ARGUMENT = ctypes.c_void_p()
_ARGUMENT_LIST = ctypes.pointer(_ARGUMENT)


def bare_entry(contender: Bare, case: Case) -> Workload:
    fixture = contender.fixture
    x, out = contender.views(case)
    x.copy_(fixture.inputs[case.dtype][fixture.me.rank, : len(x)])
    entry, arguments = contender.buffers.all_reduce_call(
        x.data_ptr(), out.data_ptr(), len(x), BARE_DTYPES[case.dtype], nblocks=4
    )
    return Workload(
        1,
        repeated(r4d_function(entry), arguments, _LAUNCHES),
        lambda: out.fill_(math.nan),
        lambda: not torch.equal(out, fixture.sums[case.dtype][: len(x)]),
        steps=_LAUNCHES,
    )


def empty_kernel(contender: Contender, case: Case) -> Workload:
    grid, block, shared_bytes, extra = (1, 1, 1), (64, 1, 1), 0, 0
    arguments = [kernels.empty_kernel(), *grid, *block, shared_bytes, contender.fixture.stream]
    arguments += [ctypes.addressof(_ARGUMENT_LIST), extra]
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernel
    return Workload(1, repeated(launch, arguments, _LAUNCHES), steps=_LAUNCHES)
