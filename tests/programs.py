"""Running a program, and failing with all that it printed."""

import os
import subprocess


def finish(*command, status=0, **environment):
    done = subprocess.run(
        command, env={**os.environ, **environment}, text=True, capture_output=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def output(*command, **environment):
    return finish(*command, **environment).stdout
