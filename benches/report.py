"""Prints a run's records as Markdown tables, with the targets last. It needs no GPU."""

import argparse
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from .cases import DTYPES, OPS, size_name
from .records import Record, Results, best, hardware, read, series
from .tables import table, time_of
from .targets import MANY_RANKS, TARGETS, Score, Target, judge

_UNITS = {
    "chain": "microseconds a step",
    "sample": "microseconds a step (the floor reads w2 once)",
    "launch": "microseconds of host time (the floor launches an empty kernel)",
}
# Pairs of ours and a rival for which the report prints the ratio at each size.
_RATIOS = (("r4d-bare", "flag-push"), ("r4d", "open-mpi"))


def share_of_sms(record: Record) -> str:
    """The blocks of one rank's widest kernel over the SMs: the most that the rank can occupy."""
    return f"{min(1, record['blocks'] / record['sms']):.0%}" if "blocks" in record else "-"


def _by_size(
    title: str, results: Results, op: str, dtype: str, cell: Callable[[Record], str]
) -> str:
    lines = [(n, *line) for n in results for line in series(results, n, op, dtype).items()]
    sizes = sorted({size for *_, line in lines for size in line})
    rows = [
        [str(ranks), name, *(cell(line[size]) if size in line else "" for size in sizes)]
        for ranks, name, line in lines
    ]
    return table(
        f"{op}, {dtype}: {title}", ["ranks", "", *(size_name(size, op) for size in sizes)], rows
    )


def _ratios(results: Results, ours: str, rival: str) -> Results:
    """Records whose `us` is the rival's time over ours."""
    return {
        ranks: {
            case: {ours: {"status": "ok", "us": timed[rival]["us"] / timed[ours]["us"]}}
            for case, timed in by_case.items()
            if all("us" in timed.get(name, {}) for name in (ours, rival))
        }
        for ranks, by_case in results.items()
    }


def _creation(records: Sequence[Record]) -> str:
    times = {
        (str(r["ranks"]), r["contender"]): str(r["create_ms"])
        for r in records
        if "create_ms" in r and not r["variant"]
    }
    rows = [[*who, milliseconds] for who, milliseconds in times.items()]
    return table("Creating a communicator, in the order of creation", ["ranks", "", "ms"], rows)


def _selections(results: Results, dtype: str) -> str:
    rows = []
    for op, ranks in itertools.product(OPS, results):
        line = series(results, ranks, op, dtype).get("r4d", {}).values()
        runs = itertools.groupby((r for r in line if "select" in r), lambda r: r["select"])
        spans = [
            f"{(name or 'declined').removeprefix(op + '_')} to {size_name([*run][-1]['size'], op)}"
            for name, run in runs
        ]
        if spans and op != "chain":
            rows.append([op, str(ranks), ", ".join(spans)])
    return table("What `select` names", ["op", "ranks", "kernel"], rows)


def _failures(records: Sequence[Record]) -> str:
    counts = Counter(
        (str(r["ranks"]), f"{r['contender']} {r['variant']}".strip(), r["why"].replace("|", "/"))
        for r in records
        if r["status"] != "ok"
    )
    rows = [[*failure, str(count)] for failure, count in counts.items()]
    return table("Not timed", ["ranks", "", "why", "cases"], rows)


def _aim(target: Target) -> list[str]:
    least, most = target.sizes
    sizes = f"{size_name(least) if least else 'up'} to {size_name(most, target.op)}"
    rivals = ", ".join(target.rivals)
    aim = f"within {target.ratio}x the floor" if target.is_limit else f"{target.ratio}x {rivals}"
    aim += ", or declined" * target.may_decline
    aim += " at every rank count" * target.holds_at_many_ranks
    return [
        f"{target.op}, {sizes}" + ", through host memory" * target.through_host,
        target.ours,
        aim,
    ]


def _score(score: Score | None) -> str:
    if score is None or score.worst is None:
        return score.word if score else ""
    value, case, rival = score.worst
    word = "met" if score.word == "met" else f"**{score.word}**"
    return f"{word}: {value:.2f} ({size_name(case.size, case.op)} {case.dtype}, {rival})"


def _targets(results: Results) -> str:
    head = [f"{n} ranks" + (": ahead of every peer" if n >= MANY_RANKS else "") for n in results]
    rows = [
        [*_aim(target), *cells]
        for target in TARGETS
        if any(cells := [_score(judge(target, results, ranks)) for ranks in results])
    ]
    return table("Targets: the worst ratio, and where", ["case", "ours", "aim", *head], rows)


def sections(records: Sequence[Record], dtypes: Sequence[str], sms: Sequence[str]) -> Iterator[str]:
    results, libraries = best(records), sorted({r["library"] for r in records if "library" in r})
    yield "; ".join([hardware(records), *libraries]) + "."
    for op, dtype in itertools.product(OPS, dtypes):
        yield _by_size(_UNITS.get(op, "microseconds a call"), results, op, dtype, time_of)
        for ours, rival in _RATIOS:
            title = f"{rival}'s time over {ours}'s"
            yield _by_size(title, _ratios(results, ours, rival), op, dtype, time_of)
    on_gpus = best(r for r in records if r["gpus"])
    for op in sms:
        yield _by_size("a rank's share of the SMs", on_gpus, op, dtypes[0], share_of_sms)
    yield _creation(records)
    yield _selections(results, dtypes[0])
    yield _failures(records)
    yield _targets(on_gpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", help="a JSON-lines file")
    parser.add_argument(
        "--dtypes", nargs="+", choices=DTYPES, default=DTYPES[:1], help="the targets cover all"
    )
    parser.add_argument(
        "--sms", nargs="*", choices=OPS, default=OPS[:1], help="ops whose share of SMs to show"
    )
    options = parser.parse_args()
    print("\n\n".join(filter(None, sections(read(options.records), options.dtypes, options.sms))))


if __name__ == "__main__":
    main()
