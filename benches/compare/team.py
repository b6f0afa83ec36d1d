"""Ranks that give up a piece of work together, and carry on with the next."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import r4d
from r4d.testing.ranks import Rank

T = TypeVar("T")


class CannotRun(Exception):
    """The case is left out on purpose."""


class Setback(NamedTuple):
    status: str
    why: str


class _Abandoned(Exception):
    """Carries another rank's setback."""


class Team(Rank):
    """A rank with a setback sends it in place of whatever the others meet to exchange next."""

    def __init__(self, me: Rank) -> None:
        super().__init__(**vars(me))
        self._swap = me.exchange

    def exchange(self, mine: Any) -> list[Any]:
        everyones = self._swap(mine)
        for theirs in everyones:
            if isinstance(theirs, Setback):
                raise _Abandoned(theirs)
        return everyones

    def barrier(self) -> None:
        self.exchange(None)

    def attempt(self, work: Callable[..., T], *arguments: Any) -> T | Setback:
        """The result of the work, or on every rank the same setback."""
        try:
            try:
                result = work(*arguments)
            except _Abandoned:
                raise
            except (CannotRun, r4d.Unsupported) as error:
                self.exchange(Setback("skipped", f"cannot run here: {error}"))
            except Exception as error:
                traceback.print_exc()
                self.exchange(Setback("failed", f"rank {self.rank}: {error!r:.300}"))
            self.barrier()
        except _Abandoned as abandoned:
            return Setback(*abandoned.args[0])
        return result
