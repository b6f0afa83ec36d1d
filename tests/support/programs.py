"""Running a program, and failing with all that it printed."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def attempt(*command, cwd=None, timeout=180, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run(
        command, cwd=cwd, env=environment, text=True, capture_output=True, timeout=timeout
    )


def finish(*command, status=0, **options):
    done = attempt(*command, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def output(*command, **options):
    return finish(*command, **options).stdout
