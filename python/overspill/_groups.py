"""Parameter groups, as the C library takes them."""

from typing import Any

from . import _core
from ._errors import UnsupportedError


def group_defaults(adam: "_core.Adam") -> dict[str, Any]:
    lr, beta1, beta2, eps, weight_decay, decoupled, corrected = adam
    return {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "decoupled_weight_decay": decoupled,
        "bias_correction": corrected,
    }


def check_group(group: dict[str, Any]) -> None:
    for setting in ("amsgrad", "maximize", "differentiable"):
        if group.get(setting):
            raise UnsupportedError(f"the optimizer's {setting}=True is not supported")


def hyperparameters(group: dict[str, Any]) -> "_core.Adam":
    check_group(group)
    beta1, beta2 = group["betas"]
    return (
        group["lr"],
        beta1,
        beta2,
        group["eps"],
        group["weight_decay"],
        group["decoupled_weight_decay"],
        group["bias_correction"],
    )
