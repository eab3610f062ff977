"""Optimizers, under DeepSpeed's names."""

from . import adam

__all__ = ["adam"]
