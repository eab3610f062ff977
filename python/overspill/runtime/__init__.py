"""Learning-rate schedules, under DeepSpeed's names."""

from . import lr_schedules

__all__ = ["lr_schedules"]
