"""The `flyte batching` commands. `flyte --help` imports them, so each imports what is heavy only when it runs."""

import click

from .run import run
from .serve import serve


@click.group(commands=[serve, run])
def batching() -> None:
    """Serve a worker, or run one over a file."""
