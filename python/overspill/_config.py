"""Hands a config to the C parser, and shows what a training loop needs of the result."""

import json
import logging
import numbers
import os
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from . import _core
from ._distributed import world_size
from ._errors import InputError, logger

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

DTYPE_CODES = {torch.float32: _core.FP32, torch.bfloat16: _core.BF16, torch.float16: _core.FP16}


def _as_json(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise InputError(f"a config holds only JSON values and paths, not {value!r}")


def _parse(source: ConfigSource) -> "_core.Config":
    if isinstance(source, Mapping):
        text = json.dumps(source, default=_as_json, ensure_ascii=False, indent=1)
        return _core.config_parse(os.fsencode(text))
    if isinstance(source, str) and source.lstrip().startswith("{"):
        return _core.config_parse(os.fsencode(source))
    if isinstance(source, str | os.PathLike):
        return _core.config_load(os.fsencode(os.path.expanduser(source)))
    raise InputError(f"a config is a dict or the path of a JSON file, not {source!r}")


_in_use: "weakref.WeakSet[Config]" = weakref.WeakSet()


class Config:
    """Has the fields of osp_training."""

    stage: int
    micro_batch_size: int
    accumulation_steps: int
    steps_per_print: int
    gradient_clipping: float
    auto_cast: bool
    drop_last: bool
    quantized_weights: bool
    cpu_checkpointing: bool
    gather_16bit_weights: bool
    has_optimizer: bool
    adam: "_core.Adam"

    def __init__(self, source: ConfigSource) -> None:
        self._remarks: set[str] = set()
        logger.addFilter(self._is_news)
        try:
            self.handle = _parse(source)
        finally:
            logger.removeFilter(self._is_news)
        _in_use.add(self)
        self.ranks = world_size()
        training = _core.config_training(self.handle, self.ranks)
        dtype_code = training.pop("dtype")
        vars(self).update(training)
        self.dtype = next(dtype for dtype, code in DTYPE_CODES.items() if code == dtype_code)

    def check_filled(self) -> None:
        """Refuses what is "auto" for a trainer, which may build the model before it fills it in."""
        _core.config_check_filled(self.handle)

    def as_dict(self) -> dict[str, Any]:
        """As it was written, with each honoured value in its plainest spelling."""
        return json.loads(_core.config_json(self.handle), strict=False)  # type: ignore[no-any-return]

    def _is_news(self, record: logging.LogRecord) -> bool:
        """zero.Init and initialize read the same config, and one warning is enough."""
        remark = record.getMessage()
        self._remarks.add(remark)
        return not any(remark in other._remarks for other in _in_use)

    def dtype_for(self, parameter: torch.Tensor) -> torch.dtype:
        """A 16-bit config casts floating-point parameters. Any other leaves them as they are."""
        casts = self.dtype != torch.float32 and parameter.dtype in (*DTYPE_CODES, torch.float64)
        return self.dtype if casts else parameter.dtype
