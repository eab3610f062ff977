"""Activation checkpointing, with DeepSpeed's calls."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from ._activations import paging_checkpoints
from ._config import Config, ConfigSource
from ._errors import UnsupportedError
from ._store import Store


@dataclasses.dataclass
class _Settings:
    configured: bool = False
    paged: bool = False  # even where the engine's config does not say so


_settings = _Settings()


def configure(
    mpu_: object = None,
    deepspeed_config: ConfigSource | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Optional. Only `checkpoint_in_cpu`, or the config's `cpu_checkpointing`, has an effect."""
    if mpu_ is not None:
        raise UnsupportedError("model parallelism (mpu) is not supported")
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        checkpoint_in_cpu = Config(deepspeed_config).cpu_checkpointing
    _settings.configured, _settings.paged = True, bool(checkpoint_in_cpu)


def is_configured() -> bool:
    return _settings.configured


def reset() -> None:
    """There are no buffers to reset: a saved activation is freed with its graph."""


def non_reentrant_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `function`, keeps only its arguments, and runs it again in the backward pass."""
    names, count = [*kwargs], len(args)

    # Keyword arguments go by position, since only those are saved through the hooks.
    def run(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    store = Store.latest()
    with paging_checkpoints(store, _settings.paged) if store else contextlib.nullcontext():
        return torch.utils.checkpoint.checkpoint(run, *args, *kwargs.values(), use_reentrant=False)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The same, but as in DeepSpeed a list becomes a tuple, and one of one item is unwrapped."""
    outputs = non_reentrant_checkpoint(function, *args, **kwargs)
    if type(outputs) not in (list, tuple):
        return outputs
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
