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
class Settings:
    """As the application gave them, until `connect` gives the three switches their plain values.

    Several routers may share one, so each plain value must itself be a valid setting.
    """

    exact: Any = True
    max_bytes: Any = None
    timeout: Any = None
    deterministic: Any = False
    tuning: Any = None
    transport: Any = None
    compress: Any = None
    """The plugins' `R4D_COMPRESS`."""


@dataclass
class Machines:
    local: Communicator | None
    """Among the ranks of this machine. Every rank of the group has one, or none has."""
    across: Any
    """If they span machines, the group of the ranks that have this rank's place on theirs."""
    reason: str
    """Why no one communicator covers the group; empty if one does."""
    name: str = ""
    """A random name that all ranks know, if one communicator covers the group."""


def connect(group: Any, device: torch.device | InvalidArgument, settings: Settings) -> Machines:
    """All ranks call together, and come to the same verdict, or all raise the same error.

    A bad setting on any rank is such an error. In place of a device, a rank may bring its own.
    """

    def gather(mine: Any) -> list[Any]:
        everyones = [None] * group.size()
        # gloo's threads cannot write to a tensor that was made in inference mode.
        with torch.inference_mode(False):
            dist.all_gather_object(everyones, mine, group)
        return everyones

    refusal = device if isinstance(device, InvalidArgument) else None
    try:
        settings.exact = _settings.switch("exact", settings.exact)
        settings.deterministic = _settings.switch("deterministic", settings.deterministic)
        settings.compress = "wht6" if _settings.codec("R4D_COMPRESS", settings.compress) else None
        _settings.byte_count("max_bytes", settings.max_bytes)
        _settings.milliseconds(settings.timeout)
        if settings.deterministic and not settings.exact:
            raise InvalidArgument("deterministic=True needs exact=True")
    except InvalidArgument as error:
        refusal = error
    switches = settings.exact is True, settings.deterministic is True, settings.compress == "wht6"
    ids, names, exacts, deterministics, compressions, refusals = zip(
        *gather((queries.machine_id(), secrets.token_hex(), *switches, refusal)), strict=True
    )
    for rank, refusal in enumerate(refusals):
        if refusal is not None:
            raise InvalidArgument(f"on rank {rank}, {refusal}")
    if len(set(deterministics)) > 1:
        raise Mismatch("only some of the ranks have deterministic=True")
    if len(set(compressions)) > 1:
        raise Mismatch("only some of the ranks have R4D_COMPRESS=wht6")
    assert isinstance(device, torch.device)
    members = {machine: [r for r, theirs in enumerate(ids) if theirs == machine] for machine in ids}
    rank = group.rank()
    neighbours, sizes = members[ids[rank]], {len(ranks) for ranks in members.values()}
    spans = f"the group spans {len(members)} machines" if len(members) > 1 else ""
    if spans and (any(exacts) or len(sizes) > 1 or sizes == {1}):
        return Machines(None, None, spans)

    local, failure, place = None, None, neighbours.index(rank)
    try:
        if device.type not in ("cpu", "cuda"):
            raise Unsupported(f"r4d does not run on {device.type}")
        options = {
            k: v for k, v in vars(settings).items() if k not in ("deterministic", "compress")
        }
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
        return Machines(local, None, "", names[0])
    peers = [dist.get_global_rank(group, ranks[place]) for ranks in members.values()]
    across = dist.new_group(peers, backend=dist.get_backend(group), use_local_synchronization=True)
    return Machines(local, across, spans)
