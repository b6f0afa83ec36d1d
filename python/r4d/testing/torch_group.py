"""A `torch.distributed` group among the ranks of `run_ranks`."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from .ranks import Rank


def join(me: Rank, folder: str | Path, backend: str | None = None) -> torch.device:
    """Forms the default group on loopback, by default with NCCL on GPUs. Gives the device."""
    device = torch.device(me.device.name)
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0"
    )
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if me.world > torch.cuda.device_count() and "NCCL_MULTI_RANK_GPU_ENABLE" not in os.environ:
            # NCCL accepts ranks that share a GPU if it takes them for different machines.
            os.environ["NCCL_HOSTID"] = f"rank{me.rank}"
    store = dist.FileStore(str(Path(folder, "store")), me.world)
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    dist.init_process_group(backend, store=store, rank=me.rank, world_size=me.world)
    return device
