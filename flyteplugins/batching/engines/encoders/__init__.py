"""Engines that read a text once and give a vector or a label."""

from .engine import TorchClassifier, TorchEmbedder

__all__ = ["TorchClassifier", "TorchEmbedder"]
