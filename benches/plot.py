"""Draws a run's bf16 all-reduce times, a panel to a rank count. It needs matplotlib."""

import argparse

import matplotlib
from matplotlib.figure import Figure

from .cases import KIB, size_name
from .records import best, hardware, read, series

_STYLES = {
    "r4d": ("#0072b2", "o-"),
    "r4d-registered": ("#56b4e9", "s-"),
    "nccl": ("#d55e00", "o--"),
    "nccl-symmetric": ("#e69f00", "s--"),
    "torch": ("#cc79a7", "^--"),
    "floor": ("#666666", ":"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", help="a JSON-lines file")
    parser.add_argument("picture", help="an .svg or .png file")
    options = parser.parse_args()
    records = read(options.records)
    results, legend = best(records), {}
    figure = Figure(figsize=(max(8, 2.8 * len(results)), 3.8), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    for panel, ranks in zip(panels, results, strict=True):
        lines = series(results, ranks, "allreduce", "bf16")
        for name, (color, style) in _STYLES.items():
            if times := {size: r["us"] for size, r in lines.get(name, {}).items() if "us" in r}:
                (legend[name],) = panel.loglog([*times], [*times.values()], style, c=color, ms=3)
        ticks = [KIB << shift for shift in (0, 5, 10, 15)]
        panel.set_xticks(ticks, [size_name(tick) for tick in ticks])
        panel.yaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.set_title(f"{ranks} ranks")
    panels[0].set_ylabel("microseconds a call")
    figure.suptitle(f"All-reduce of bf16 on {hardware(records)}")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=6, frameon=False)
    # Text stays text, which keeps an SVG small.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(options.picture)


if __name__ == "__main__":
    main()
