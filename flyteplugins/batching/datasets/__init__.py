"""Files in, files out: a worker run over every row, resumably."""

from ..errors import needs_extra

with needs_extra("data"):
    from .run import run_file

__all__ = ["run_file"]
