"""Running a script in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def start(script, *arguments, **environment):
    """A variable given as None is removed."""
    env = {
        name: str(value) for name, value in (os.environ | environment).items() if value is not None
    }
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=env, cwd=Path(__file__).parents[1], **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=400)  # only a hang gets near this
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run(script, *arguments, **environment):
    return finish(start(script, *arguments, **environment))
