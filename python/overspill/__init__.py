"""Train PyTorch models larger than device memory, from DeepSpeed's JSON."""

from . import _core, checkpointing, ops, runtime, utils, zero
from ._distributed import add_config_arguments, init_distributed
from ._engine import Engine
from ._errors import (
    BudgetError,
    InputError,
    OverspillError,
    RankError,
    StorageError,
    UnsupportedError,
)
from ._initialize import initialize
from ._stand_in import enable

__version__ = _core.version()

DeepSpeedEngine = Engine

_core.lend_openmp_threads()  # PyTorch has loaded them by now

__all__ = [
    "BudgetError",
    "DeepSpeedEngine",
    "Engine",
    "InputError",
    "OverspillError",
    "RankError",
    "StorageError",
    "UnsupportedError",
    "add_config_arguments",
    "checkpointing",
    "enable",
    "init_distributed",
    "initialize",
    "ops",
    "runtime",
    "utils",
    "zero",
]
