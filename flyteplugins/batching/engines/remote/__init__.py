"""The client of a served worker, and the wire format that it shares with the server."""

from .engine import RemoteEngine

__all__ = ["RemoteEngine"]
