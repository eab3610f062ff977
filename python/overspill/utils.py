"""A paged parameter's fp32 master, moments and gradient, and DeepSpeed's other helpers.

The getters give copies. With several ranks, all must call a setter, and a `full` one takes rank
0's values. A `local` value is this rank's shard, flat.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import _core
from ._errors import InputError, logger
from ._gathered import GatheredTensor
from ._paged import PagedTensor, is_whole, plain
from ._store import Slot

__all__ = [
    "RepeatingLoader",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
    "safe_update_full_grad_vectorized",
    "set_z3_leaf_modules",
    "unset_z3_leaf_modules",
]

_MOMENTS = {"exp_avg": _core.EXP_AVG, "exp_avg_sq": _core.EXP_AVG_SQ}


def _moment(key: str) -> int:
    if key not in _MOMENTS:
        raise InputError(f"Adam's state is {' and '.join(_MOMENTS)}, not {key!r}")
    return _MOMENTS[key]


def _slot_of(parameter: Tensor) -> Slot:
    whole = isinstance(parameter, GatheredTensor) or is_whole(parameter)
    if not (isinstance(parameter, PagedTensor) and whole):
        raise InputError("this is not a parameter of a model that overspill.initialize has paged")
    return parameter._source.slot


def _shard_of(parameter: Tensor) -> slice:
    first, count = _core.tensor_query(*_slot_of(parameter).key)[2:4]
    return slice(first, first + count)


def _check_size(values: Tensor, count: int, whose: str) -> None:
    if values.numel() != count:
        raise InputError(f"{values.numel()} values cannot replace the {count} of {whose}")


def _read(parameter: Tensor, part: int) -> Tensor:
    return _slot_of(parameter).read(part).view(parameter.shape).to(parameter.device)


def _read_shard(parameter: Tensor, part: int) -> Tensor:
    # All ranks ask for the same, so that none leaves while another still needs its help.
    return _slot_of(parameter).read(part)[_shard_of(parameter)].to(parameter.device, copy=True)


def _write(parameter: Tensor, part: int, values: Tensor) -> None:
    slot = _slot_of(parameter)
    _check_size(values, parameter.numel(), slot.name)
    slot.write(part, plain(values))
    if part == _core.MASTER:
        if isinstance(parameter, GatheredTensor) and parameter._source.kept is not None:
            parameter.data = slot.read(_core.WEIGHTS).view(parameter.shape)
        torch.autograd.graph.increment_version(parameter)
        torch.clear_autocast_cache()


def _write_shard(parameter: Tensor, part: int, values: Tensor) -> None:
    slot, shard = _slot_of(parameter), _shard_of(parameter)
    _check_size(values, shard.stop - shard.start, f"this rank's shard of {slot.name}")
    whole = torch.zeros(parameter.numel(), dtype=torch.float32, device=parameter.device)
    whole[shard] = values.detach().flatten()
    if slot.store.config.ranks > 1:
        slot.store.sync()
        torch.distributed.all_reduce(whole.view(torch.int32))  # as integers, to keep every bit
    _write(parameter, part, whole)


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    return _read(param, _core.MASTER)


def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    return _read_shard(param, _core.MASTER)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Sets the working weights too."""
    _write(param, _core.MASTER, value)


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    _write_shard(param, _core.MASTER, value)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    return _read(param, _moment(optim_state_key))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    return _read_shard(param, _moment(optim_state_key))


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _write(param, _moment(optim_state_key), value)


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _write_shard(param, _moment(optim_state_key), value)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The gradient so far, without the loss scale."""
    return None if param.grad is None else _read(param, _core.GRADIENT)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return None if param.grad is None else _read_shard(param, _core.GRADIENT)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _write(param, _core.GRADIENT, value)


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    _write_shard(param, _core.GRADIENT, value)


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Replaces each gradient with `update_func(gradient, parameter)`."""
    for parameter in param_list:
        if (gradient := safe_get_full_grad(parameter)) is not None:
            safe_set_full_grad(parameter, update_func(gradient, parameter))


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Needless, since ranks may take different paths through any module. Returns those meant."""
    meant = set(leaf_module_classes)
    return [m for m in model.modules() if meant & {*type(m).__mro__, type(m).__name__}]


unset_z3_leaf_modules = set_z3_leaf_modules


class RepeatingLoader:
    """Starts a loader again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)
