"""Ranks that abandon a case together when one of them fails, and carry on with the next."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import r4d
from r4d.testing.ranks import Rank

T = TypeVar("T")


class CannotRun(Exception):
    """The case is left out on purpose."""


class Failure(NamedTuple):
    status: str
    why: str


class _Abandoned(Exception):
    """Carries another rank's failure."""


class Group(Rank):
    """A rank that fails sends its `Failure` as its part of the others' next barrier or exchange."""

    def __init__(self, me: Rank) -> None:
        super().__init__(**vars(me))
        self._plain_exchange = me.exchange

    def exchange(self, mine: Any) -> list[Any]:
        everyones = self._plain_exchange(mine)
        for theirs in everyones:
            if isinstance(theirs, Failure):
                raise _Abandoned(theirs)
        return everyones

    def barrier(self) -> None:
        self.exchange(None)

    def attempt(self, work: Callable[..., T], *arguments: Any) -> T | Failure:
        """The result of the work, or on every rank the same failure."""
        try:
            try:
                result = work(*arguments)
            except _Abandoned:
                raise
            except (CannotRun, r4d.Unsupported) as error:
                self.exchange(Failure("skipped", f"cannot run here: {error}"))
            except Exception as error:
                traceback.print_exc()
                self.exchange(Failure("failed", f"rank {self.rank}: {error!r:.300}"))
            self.barrier()
        except _Abandoned as abandoned:
            return Failure(*abandoned.args[0])
        return result
