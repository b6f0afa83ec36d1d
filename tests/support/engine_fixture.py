"""The engines that `make engines` installs, and r4d's entry points as pip would install them."""

import logging.handlers
import os
import sys
from pathlib import Path

import pytest

from programs import ROOT

ENGINES = ROOT / ".tools/engines"


def need_engines():
    if not (ENGINES / "installed").exists():
        if "CI" in os.environ:
            pytest.fail("needs `make engines`")
        pytest.skip("needs `make engines`", allow_module_level=True)


def write_entry_points(site):
    import tomllib

    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    folder = Path(site, "r4d-0.dist-info")
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: r4d\nVersion: 0\n")
    sections = (f"[{group}]\nr4d = {entries['r4d']}\n" for group, entries in groups.items())
    (folder / "entry_points.txt").write_text("".join(sections))


def enter(me, folder):
    """Lets this rank import the engines, and keeps them on loopback."""
    site = Path(folder, f"site{me.rank}")
    write_entry_points(site)
    sys.path += [str(site), str(ENGINES / "site")]
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", XDG_CACHE_HOME=str(site))
    os.environ.update(VLLM_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")


def listen(name):
    """Gives a function that lists a logger's lines. An engine resets its loggers as it loads."""
    handler, log = logging.handlers.BufferingHandler(1000), logging.getLogger(name)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    return lambda: [record.getMessage() for record in handler.buffer]
