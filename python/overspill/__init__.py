"""Train PyTorch models larger than device memory, from DeepSpeed's JSON."""

from . import _core, utils, zero
from ._engine import Engine
from ._errors import BudgetError, InputError, OverspillError, StorageError, UnsupportedError
from ._initialize import initialize

__version__ = _core.version()

__all__ = [
    "BudgetError",
    "Engine",
    "InputError",
    "OverspillError",
    "StorageError",
    "UnsupportedError",
    "initialize",
    "utils",
    "zero",
]
