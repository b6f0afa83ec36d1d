"""Building and running C++ applications."""

import re

from programs import output

CXX = ["c++", "-std=c++17", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"]


def check_vllm_host(program, world, device, fallback, types, **environment):
    """The example checks each result itself. This checks that both routes ran, for each type."""
    printed = output(program, str(world), R4D_TIMEOUT_MS="10000", **environment)
    line = rf"^(\w+), {world} ranks on {device}: (\d+) right by r4d, (\d+) right by {fallback}$"
    tallies = re.findall(line, printed, re.M)
    assert [name for name, _, _ in tallies] == types, printed
    assert all(int(ours) > 0 and int(theirs) > 0 for _, ours, theirs in tallies), printed
