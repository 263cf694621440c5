"""Runs an example through its real command."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
BIN = Path(sys.executable).parent


def run(*command, cwd, env=None, timeout=280):
    """What the command printed, on both streams. It must succeed. Flyte's caches and outputs go under `cwd`."""
    isolated = {
        "HOME": str(cwd),
        "TMPDIR": str(cwd),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "COLUMNS": "1000",  # or rich wraps and shortens the results
        "NO_COLOR": "1",
    }
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=os.environ | isolated | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def flyte_run(example, task, *arguments, cwd, env=None):
    """`flyte run --local`. `example` is a file name in examples/, or a whole path."""
    return run(BIN / "flyte", "run", "--local", _copied(example, cwd), task, *arguments, cwd=cwd, env=env)


def pyflyte_run(example, workflow, *arguments, cwd, env=None):
    """`pyflyte run`. `example` is a file name in examples/, or a whole path."""
    return run(BIN / "pyflyte", "run", _copied(example, cwd), workflow, *arguments, cwd=cwd, env=env)


def _copied(example, cwd):
    """A user copies the file into a project of their own."""
    source = EXAMPLES / example
    (Path(cwd) / source.name).write_text(source.read_text())
    return source.name
