"""Gives each of the ranks that share a GPU its own SMs, as a green context."""

import functools
from typing import Any

import torch
from cuda.bindings import driver

# The least that a green context on Hopper can have.
_UNIT_SMS = 8


def _call(name: str, *arguments: Any) -> Any:
    code, *results = getattr(driver, name)(*arguments)
    if code:
        raise RuntimeError(f"{name} gave {code!r}")
    return results[0] if len(results) == 1 else results


@functools.cache
def stream_for(rank: int, world: int) -> torch.cuda.Stream:
    """Work on this stream, in graphs too, stays on the rank's share of the SMs."""
    device = _call("cuDeviceGet", 0)
    sms = _call("cuDeviceGetDevResource", device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    most = torch.cuda.get_device_properties(0).multi_processor_count // _UNIT_SMS
    units, count, _ = _call("cuDevSmResourceSplitByCount", most, sms, 0, _UNIT_SMS)
    share = count // world
    description = _call("cuDevResourceGenerateDesc", units[rank * share :][:share], share)
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = _call("cuGreenCtxCreate", description, device, flags)
    stream = _call(
        "cuGreenCtxStreamCreate", context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0
    )
    return torch.cuda.ExternalStream(int(stream))
