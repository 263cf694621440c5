"""The `flyte batching` commands. `flyte --help` imports them, so each imports what is heavy only when it runs."""

import click

from .serve import serve


@click.group(commands=[serve])
def batching() -> None:
    """Serve a worker, or run one over a file."""
