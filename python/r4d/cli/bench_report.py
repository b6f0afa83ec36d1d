"""The report of `python -m r4d bench`, as tables and as a picture."""

from typing import Any

from . import crossovers


def _comparison(report: dict[str, Any]) -> str:
    lines = [
        f"# r4d {report['version']} beside {report['fallback']}: "
        f"{report['ranks']} ranks on {report['hardware']}",
        f"# {report['dtype']}, {report['method']}; time in us, bandwidth in GB/s",
        f"#{'':35}{'r4d':^34}{'fallback':^34}",
        f"# {'op':14}{'size':>11}{'count':>10}"
        + f"{'time':>10}{'algbw':>8}{'busbw':>8}{'#wrong':>8}" * 2
        + f"{'ratio':>7}  select",
    ]
    for row in report["rows"]:
        sides = (row["r4d"], row["fallback"])
        columns = "".join(
            f"{s['time_us']:10.2f}{s['algbw']:8.2f}{s['busbw']:8.2f}{s['wrong']:8}" for s in sides
        )
        ratio = sides[1]["time_us"] / sides[0]["time_us"]
        lines.append(
            f"  {row['op']:14}{row['size']:11}{row['count']:10}{columns}"
            f"{ratio:7.2f}  {row['kernel'] or 'fallback'}"
        )
    eager = ", ".join(f"{name} {time:.1f}" for name, time in report["eager_host_us"].items())
    return "\n".join(
        [*lines, f"# host time of an eager 16 KiB all-reduce from Python, us: {eager}"]
    )


def _kernel_tables(report: dict[str, Any]) -> str:
    lines = []
    for op, sweep in crossovers.sweeps(report["rows"] + report["closer_rows"]).items():
        names = [crossovers.short(op, name) for name in crossovers.candidates(sweep)]
        widths = [max(len(name) + 2, 12) for name in names]
        heads = "".join(name.rjust(width) for name, width in zip(names, widths, strict=True))
        lines += ["#", f"# {op} by each kernel, us", f"# {'input bytes':>12}{heads}  choice"]
        for row in sweep:
            times = zip(crossovers.times(row).values(), widths, strict=True)
            choices = crossovers.choices_at(report["crossovers"].get(op, []), row["input_bytes"])
            lines.append(
                f"# {row['input_bytes']:12}{''.join(f'{t:{width}.2f}' for t, width in times)}"
                f"  {crossovers.spelled(op, choices)}"
            )
    return "\n".join(lines)


def tables(report: dict[str, Any]) -> str:
    return f"{_comparison(report)}\n{_kernel_tables(report)}"


def advice(report: dict[str, Any]) -> str:
    if report["noise"]:
        lines = ["These times are too noisy to tune from. Repeat them on an idle machine:"]
        return "\n# ".join(["#", *lines, *(f"  {case}" for case in report["noise"])])
    return (
        f"#\n# To apply these crossovers to groups of {report['ranks']}, export this on every rank:"
        f'\nR4D_TUNING="{report["tuning"]}"'
    )


def plot(report: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    ops = list(dict.fromkeys(row["op"] for row in report["rows"]))
    figure = Figure(figsize=(1 + 4 * len(ops), 4), layout="constrained")
    figure.suptitle(
        f"{report['ranks']} ranks on {report['hardware']}, {report['dtype']}", fontsize="medium"
    )
    for axes, op in zip(figure.subplots(1, len(ops), squeeze=False)[0], ops, strict=True):
        rows = [row for row in report["rows"] if row["op"] == op]
        for side, label in [("r4d", "r4d"), ("fallback", report["fallback"])]:
            axes.loglog(
                [row["size"] for row in rows],
                [row[side]["time_us"] for row in rows],
                "o-",
                label=label,
            )
        axes.set_xscale("log", base=2)
        axes.set(title=op, xlabel="bytes", ylabel="microseconds")
        axes.legend()
    figure.savefig(path)
