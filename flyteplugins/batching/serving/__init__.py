"""HTTP in front of a worker."""

from .access import Access, SetupError
from .process import serve

__all__ = ["Access", "SetupError", "serve"]
