"""Copies of a paged parameter's fp32 master, moments and gradient."""

from torch import Tensor

from . import _core
from ._errors import InputError
from ._paged import PagedTensor, is_whole

_MOMENTS = {"exp_avg": _core.EXP_AVG, "exp_avg_sq": _core.EXP_AVG_SQ}


def _read(parameter: Tensor, part: int) -> Tensor:
    if not isinstance(parameter, PagedTensor) or not is_whole(parameter):
        raise InputError("this is not a parameter of a model that overspill.initialize has paged")
    return parameter._source.slot.read(part).view(parameter.shape).to(parameter.device)


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    return _read(param, _core.MASTER)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    if optim_state_key not in _MOMENTS:
        raise InputError(f"Adam's state is {' and '.join(_MOMENTS)}, not {optim_state_key!r}")
    return _read(param, _MOMENTS[optim_state_key])


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The gradient so far, without the loss scale."""
    return None if param.grad is None else _read(param, _core.GRADIENT)
