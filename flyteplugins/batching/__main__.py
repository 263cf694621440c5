"""`python -m flyteplugins.batching` is `flyte batching`, without loading flyte's own commands."""

from .cli import batching

if __name__ == "__main__":
    batching(prog_name="python -m flyteplugins.batching")
