"""Reads the grid sizes out of a captured graph."""

import ctypes
import math
from typing import Any

from r4d.testing.device import cuda

_KERNEL_NODE, _ENOUGH_KERNELS = 0, 12


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("rest", ctypes.c_void_p * 4),
    )


def most_blocks(graph: Any) -> int:
    """The largest grid. The graph repeats one call, so its first kernels are enough."""
    handle, count, grids = graph.raw_cuda_graph(), ctypes.c_size_t(), []
    cuda("cuGraphGetNodes", handle, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    cuda("cuGraphGetNodes", handle, nodes, ctypes.byref(count))
    for node in nodes:
        kind, kernel = ctypes.c_int(), _KernelNode()
        cuda("cuGraphNodeGetType", node, ctypes.byref(kind))
        if kind.value == _KERNEL_NODE:
            cuda("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(kernel))
            grids.append(math.prod(kernel.grid))
            if len(grids) == _ENOUGH_KERNELS:
                break
    return max(grids)
