"""DeepSpeed's warm-up schedules, for any torch optimizer. The formulas are the C library's."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._errors import InputError, UnsupportedError

_Rates = float | Sequence[float]


def _per_group(optimizer: Optimizer, name: str, rates: _Rates | None) -> list[float]:
    """None stands for the optimizer's own rates."""
    groups = optimizer.param_groups
    if rates is None:
        return [float(group["lr"]) for group in groups]
    if not isinstance(rates, Sequence):
        return [float(rates)] * len(groups)
    if len(rates) != len(groups):
        raise InputError(
            f"{name} lists {len(rates)} rates, but the optimizer has {len(groups)} parameter groups"
        )
    return [float(rate) for rate in rates]


def _count(name: str, steps: Any, least: int = 0) -> int:
    if isinstance(steps, str) or not (steps >= least and steps % 1 == 0):
        raise InputError(f"{name} must be a whole number, {least} or more, not {steps!r}")
    return int(steps)


class _Schedule:
    _kind: int
    total_num_steps = 0
    warmup_min_ratio = cos_min_ratio = 0.0

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: _Rates = 0.0,
        warmup_max_lr: _Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        if warmup_type not in ("log", "linear"):
            raise InputError(f'warmup_type must be "log" or "linear", not {warmup_type!r}')
        self.optimizer, self.warmup_type = optimizer, warmup_type
        self.min_lrs = _per_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self.max_lrs = _per_group(optimizer, "warmup_max_lr", warmup_max_lr)
        self.warmup_num_steps = _count("warmup_num_steps", warmup_num_steps)
        self._move_to(last_batch_iteration)

    def _move_to(self, iteration: int) -> None:
        self.last_batch_iteration = _count("last_batch_iteration", iteration, least=-1)
        # As in DeepSpeed, a group that was added later keeps its own rate.
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def get_lr(self) -> list[float]:
        linear = self.warmup_type == "linear"
        shape = self._kind, linear, self.warmup_num_steps, self.total_num_steps
        ratios = self.warmup_min_ratio, self.cos_min_ratio
        return [
            _core.schedule_lr(*shape, low, high, *ratios, self.last_batch_iteration)
            for low, high in zip(self.min_lrs, self.max_lrs, strict=True)
        ]

    get_last_lr = get_lr

    def step(self, last_batch_iteration: int | None = None) -> None:
        following = self.last_batch_iteration + 1
        self._move_to(following if last_batch_iteration is None else last_batch_iteration)

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Also sets the optimizer's rates."""
        self._move_to(state_dict["last_batch_iteration"])


class WarmupLR(_Schedule):
    """Rises to `warmup_max_lr`, by default the optimizer's rate, and stays there."""

    _kind = _core.SCHEDULE_WARMUP


class WarmupDecayLR(WarmupLR):
    """Rises to `warmup_max_lr`, then falls in a straight line to `warmup_min_lr`."""

    _kind = _core.SCHEDULE_DECAY

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: _Rates = 0.0,
        warmup_max_lr: _Rates | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _count("total_num_steps", total_num_steps)
        rates = warmup_min_lr, warmup_max_lr
        super().__init__(optimizer, *rates, warmup_num_steps, warmup_type, last_batch_iteration)


class WarmupCosineLR(_Schedule):
    """Rises to the optimizer's rate, then falls along a cosine. The ratios are of that rate."""

    _kind = _core.SCHEDULE_COSINE

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _count("total_num_steps", total_num_steps)
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type, last_batch_iteration)


_SCHEDULES = {each.__name__: each for each in (WarmupLR, WarmupDecayLR, WarmupCosineLR)}
VALID_LR_SCHEDULES = list(_SCHEDULES)


def from_section(optimizer: Optimizer, section: Mapping[str, Any]) -> _Schedule:
    """The schedule of a config's `scheduler` section, which the config reader has checked."""
    schedule = _SCHEDULES[section["type"]]
    given = section.get("params")
    given = given if isinstance(given, Mapping) else {}
    names = inspect.signature(schedule).parameters  # the section may hold notes too
    return schedule(optimizer, **{n: given[n] for n in names if given.get(n) is not None})


def __getattr__(name: str) -> Any:
    if name in ("OneCycle", "LRRangeTest"):
        raise UnsupportedError(f"{name} is not supported; torch.optim.lr_scheduler's schedules are")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
