"""The library's statuses as exceptions, and its log lines as `logging` records."""

import logging

import torch.distributed as dist

from . import _core

logger = logging.getLogger("overspill")

# For what the user has asked to see, which must show whether or not logging is set up.
_reports = logger.getChild("reports")
_reports.setLevel(logging.INFO)
_terminal = logging.StreamHandler()
_terminal.addFilter(lambda record: not logger.hasHandlers())
_reports.addHandler(_terminal)


def announce(message: str, *values: object) -> None:
    """Rank 0 speaks for all."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        _reports.info(message, *values)


class OverspillError(RuntimeError):
    """Any failure of the engine."""


class InputError(OverspillError, ValueError):
    """A bad config, argument or order of calls."""


class UnsupportedError(InputError):
    """A valid request for something that Overspill lacks."""


class BudgetError(InputError):
    """The job does not fit in `host_memory` or `device_memory`."""


class StorageError(OverspillError, OSError):
    """A file could not be made, read or written, or gave back other bytes than it was given."""


class RankError(OverspillError):
    """Another rank failed, vanished or disagrees with this one."""


_BY_STATUS: dict[int, type[OverspillError]] = {
    _core.ERROR_INPUT: InputError,
    _core.ERROR_UNSUPPORTED: UnsupportedError,
    _core.ERROR_BUDGET: BudgetError,
    _core.ERROR_IO: StorageError,
    _core.ERROR_CORRUPT: StorageError,
    _core.ERROR_RANKS: RankError,
}


def _error_for(status: int, message: str) -> Exception:
    return _BY_STATUS.get(status, OverspillError)(message)


def _log(level: int, line: str) -> None:
    logger.log(logging.WARNING if level == _core.LOG_WARNING else logging.INFO, "%s", line)


_core.set_hooks(_error_for, _log)
