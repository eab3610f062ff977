"""Adam on the C library's kernel, for ordinary tensors in host memory.

Passed to `overspill.initialize`, either class gives the engine its groups and settings.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._config import DTYPE_CODES
from .._errors import InputError, UnsupportedError
from .._groups import check_group, group_defaults, hyperparameters

_MOMENTS = ("exp_avg", "exp_avg_sq")


def _new_state(parameter: Tensor) -> dict[str, Any]:
    moments = {n: torch.zeros(parameter.shape, dtype=torch.float32, device="cpu") for n in _MOMENTS}
    return {"step": 0, **moments}


def _refusal(parameter: Tensor, gradient: Tensor) -> UnsupportedError:
    return UnsupportedError(
        "on its own, this optimizer updates dense fp32, bf16 and fp16 tensors in host memory, not "
        f"{parameter.dtype} on {parameter.device} with a {gradient.layout} gradient in "
        f"{gradient.dtype}; for a GPU, pass it to overspill.initialize"
    )


class DeepSpeedCPUAdam(torch.optim.Optimizer):
    """AdamW, or Adam if `adamw_mode` is false, on `torch.get_num_threads()` threads.

    The moments are always fp32. 16-bit weights have no master copy: each update rounds them.
    """

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        check_group({"amsgrad": amsgrad})
        self.adam_w_mode = adamw_mode
        defaults = group_defaults((lr, *betas, eps, weight_decay, adamw_mode, bias_correction))
        super().__init__(model_params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_group(param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this class's state, DeepSpeed's or torch's."""
        # torch would cast the moments to the weights' dtype.
        super().load_state_dict({**state_dict, "state": {}})
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({**self.defaults, **group})
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                if loaded := state_dict["state"].get(index):
                    state = self.state[parameter] = _new_state(parameter)
                    state["step"] = int(loaded["step"])
                    for name in _MOMENTS:
                        state[name].copy_(loaded[name].reshape(parameter.shape))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        tasks, updated, states, scattered, copies = [], [], [], [], []
        all_states, fp32 = self.state, torch.float32
        # With small tensors this loop takes longer than the update, so it calls no helpers.
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                dtype, elements, weights = parameter.dtype, parameter.numel(), parameter
                code = DTYPE_CODES.get(dtype)
                suits = gradient.dtype is dtype and gradient.is_cpu and not gradient.is_sparse
                if code is None or not (suits and parameter.is_cpu):
                    raise _refusal(parameter, gradient)
                state = all_states[parameter]
                if not state:
                    state.update(_new_state(parameter))
                first, second = state["exp_avg"], state["exp_avg_sq"]
                # The kernel trusts these sizes, and `.data =` can change a parameter's.
                if not (
                    first.numel() == second.numel() == gradient.numel() == elements
                    and first.dtype is second.dtype is fp32
                    and first.is_cpu
                    and second.is_cpu
                    and first.is_contiguous()
                    and second.is_contiguous()
                ):
                    raise InputError(
                        f"a parameter of shape {tuple(parameter.shape)} needs a gradient and "
                        "contiguous fp32 moments of its own size"
                    )
                if not (parameter.is_contiguous() and gradient.is_contiguous()):
                    weights, gradient = parameter.detach().contiguous(), gradient.contiguous()
                    scattered.append((parameter, weights))
                    copies.append(gradient)  # which must outlive the update
                arrays = (
                    weights.data_ptr(),
                    gradient.data_ptr(),
                    first.data_ptr(),
                    second.data_ptr(),
                )
                tasks.append((code, number, elements, int(state["step"]) + 1, *arrays))
                updated.append(parameter)
                states.append(state)
        groups = [hyperparameters(group) for group in self.param_groups]
        _core.adam_update(tasks, groups, torch.get_num_threads())
        for state in states:
            state["step"] += 1
        for parameter, weights in scattered:
            parameter.detach().copy_(weights)
        torch.autograd.graph.increment_version(updated)
        return loss


class FusedAdam(DeepSpeedCPUAdam):
    """The same optimizer, with the arguments of DeepSpeed's GPU version."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(
            params, lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode
        )
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)
