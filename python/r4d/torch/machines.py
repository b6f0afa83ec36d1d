"""Which ranks of a process group share a machine, and a communicator among those."""

import secrets
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .. import _settings, queries
from ..communicator import Communicator
from ..errors import Error, InvalidArgument, Mismatch, Unsupported


@dataclass
class Machines:
    local: Communicator | None
    """Among the ranks of this machine. Every rank of the group has one, or none has."""
    across: Any
    """If they span machines, the group of the ranks that have this rank's place on theirs."""
    reason: str
    """Why no one communicator covers the group; empty if one does."""


def connect(
    group: Any, device: torch.device | InvalidArgument, exact: Any, max_bytes: Any, timeout: Any
) -> Machines:
    """All ranks call together, and come to the same verdict, or all raise the same error.

    A bad setting on any rank is such an error. In place of a device, a rank may bring its own.
    """

    def gather(mine: Any) -> list[Any]:
        everyones = [None] * dist.get_world_size(group)
        dist.all_gather_object(everyones, mine, group)
        return everyones

    refusal = device if isinstance(device, InvalidArgument) else None
    try:
        exact = _settings.switch("exact", exact)
        _settings.byte_count("max_bytes", max_bytes), _settings.milliseconds(timeout)
    except InvalidArgument as error:
        refusal, exact = error, True
    ids, names, exacts, refusals = zip(
        *gather((queries.machine_id(), secrets.token_hex(), exact, refusal)), strict=True
    )
    for rank, refusal in enumerate(refusals):
        if refusal is not None:
            raise InvalidArgument(f"on rank {rank}, {refusal}")
    assert isinstance(device, torch.device)
    members = {machine: [r for r, theirs in enumerate(ids) if theirs == machine] for machine in ids}
    rank = dist.get_rank(group)
    neighbours, sizes = members[ids[rank]], {len(ranks) for ranks in members.values()}
    spans = f"the group spans {len(members)} machines" if len(members) > 1 else ""
    if spans and (any(exacts) or len(sizes) > 1 or sizes == {1}):
        return Machines(None, None, spans)

    local, failure, place = None, None, neighbours.index(rank)
    try:
        if device.type not in ("cpu", "cuda"):
            raise Unsupported(f"r4d does not run on {device.type}")
        options = {"exact": exact, "max_bytes": max_bytes, "timeout": timeout}
        name = names[neighbours[0]]
        local = Communicator(place, len(neighbours), device, rendezvous=name, **options)
    except Error as error:
        failure = error
    if failures := [failure for failure in gather(failure) if failure]:
        if local is not None:
            local.close()
        for failure in failures:
            if isinstance(failure, InvalidArgument | Mismatch):
                raise failure
        return Machines(None, None, str(failures[0]))
    if not spans:
        return Machines(local, None, "")
    peers = [dist.get_global_rank(group, ranks[place]) for ranks in members.values()]
    across = dist.new_group(
        peers, backend=dist.get_backend_config(group), use_local_synchronization=True
    )
    return Machines(local, across, spans)
