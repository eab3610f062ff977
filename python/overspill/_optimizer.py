"""The optimizer that `initialize` returns: torch's interface over the engine's Adam."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from . import _core
from ._config import Config
from ._errors import InputError, UnsupportedError
from ._gathered import GatheredTensor
from ._groups import check_group, group_defaults, hyperparameters
from ._paged import PagedTensor, take_gradient
from ._store import Store
from .ops.adam import DeepSpeedCPUAdam, FusedAdam

_ADAMS = (torch.optim.Adam, torch.optim.AdamW, DeepSpeedCPUAdam, FusedAdam)


class PagedAdam(torch.optim.Optimizer):
    """`step` also clips by the config's limit, skips non-finite steps and clears the gradients."""

    _store: Store | None = None

    def __init__(self, parameters: Any, defaults: dict[str, Any]) -> None:
        self.overflow = False
        self.gradient_norm: float | None = None
        self.scale_was_called = False  # since the last step
        self.micro_batches: int | None = None  # while the engine's step is calling this one
        self.after_step: Callable[[], Callable[[], None] | None] = lambda: None  # a weak reference
        self._original: torch.optim.Optimizer | None = None
        super().__init__(parameters, defaults)

    @classmethod
    def from_config(cls, parameters: Any, config: Config) -> "PagedAdam":
        return cls(parameters, group_defaults(config.adam))

    @classmethod
    def from_torch(cls, original: torch.optim.Optimizer) -> "PagedAdam":
        if type(original) not in _ADAMS:
            raise UnsupportedError(
                f"the optimizer is a {type(original).__qualname__}; only torch.optim.Adam, "
                "torch.optim.AdamW and those of overspill.ops.adam are supported"
            )
        if any(original.state.values()):
            raise UnsupportedError("the optimizer has taken steps, and its state would be lost")
        decoupled = type(original) is torch.optim.AdamW
        defaults = {"decoupled_weight_decay": decoupled, "bias_correction": True}
        self = cls(original.param_groups, {**defaults, **original.defaults})
        # One list of groups, so that a scheduler made for the original still steers.
        original.param_groups = self.param_groups
        self._original = original
        return self

    def group_numbers(self) -> dict[torch.Tensor, int]:
        return {p: i for i, group in enumerate(self.param_groups) for p in group["params"]}

    def attach(self, store: Store) -> None:
        """Starts taking the gradients of the parameters, which `store` now pages."""
        self._store = store
        for number in range(len(self.param_groups)):
            self._attach_group(number)

    def _attach_group(self, number: int) -> None:
        for parameter in self.param_groups[number]["params"]:
            slot = parameter._source.slot
            if slot.opaque:
                continue
            slot.assign(number, frozen=not parameter.requires_grad)
            slot.trained = True
            # A frozen parameter gets its hook too, for the day that it is unfrozen.
            requires_grad = parameter.requires_grad
            parameter.requires_grad_(True)
            if take_gradient not in (parameter._post_accumulate_grad_hooks or {}).values():
                parameter.register_post_accumulate_grad_hook(take_gradient)
            parameter.requires_grad_(requires_grad)

    def _owns(self, parameter: torch.Tensor) -> bool:
        return isinstance(parameter, PagedTensor) and parameter._source.slot.store is self._store

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_group(param_group)
        super().add_param_group(param_group)
        if self._store is None:
            return
        if not all(map(self._owns, param_group["params"])):
            self.param_groups.pop()
            raise InputError("only parameters of the initialised model can join its optimizer")
        self._attach_group(len(self.param_groups) - 1)

    @property
    def loss_scale(self) -> float:
        assert self._store
        return _core.loss_scale(self._store.handle)

    cur_scale = loss_scale

    def _divisor_for(self, parameters: list[PagedTensor]) -> int:
        """The gradients of plain `loss.backward()` calls have yet to be averaged."""
        factors = set().union(*(p._source.slot.factors for p in parameters))
        if None in factors and self.loss_scale != 1:
            raise InputError(
                "fp16 needs a scaled loss: call engine.backward(loss), or "
                "engine.scale(loss).backward(), in place of loss.backward()"
            )
        if None in factors and factors - {None, 1}:
            raise InputError(
                "this batch has gradients from engine.backward, which divides the loss by the "
                "accumulation steps, and from loss.backward(), which does not: use one of them"
            )
        # All ranks must divide alike, even one whose passes reached no parameter.
        plain = factors == {None} if factors else not self.scale_was_called
        return (self.micro_batches or 1) if plain else 1

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        assert self._store
        with torch.enable_grad():
            loss = closure() if closure else None
        parameters = [p for group in self.param_groups for p in group["params"]]
        if not all(map(self._owns, parameters)):
            raise InputError("the model has been initialised again: use its latest engine")
        if any(isinstance(p, GatheredTensor) for p in parameters):
            raise InputError("a step cannot be taken inside zero.GatheredParameters")
        divisor = self._divisor_for(parameters)
        changing = [p for p in parameters if p.requires_grad]
        groups = [hyperparameters(group) for group in self.param_groups]
        for parameter in parameters:
            parameter._source.slot.detach_gradient_views()
        self._store.loans.await_readers(forget=True)
        _core.grad_divide(self._store.handle, divisor)
        applied, self.gradient_norm = _core.step(self._store.handle, groups)
        self.overflow, self.scale_was_called = not applied, False
        for parameter in parameters:
            parameter._source.slot.factors.clear()
        if applied:
            # So that autograd refuses a graph that saved the old weights, as it does without us.
            torch.autograd.graph.increment_version(changing)
            torch.clear_autocast_cache()
            if self._store.updates_beside_passes:
                self._store.calm = _core.calm_openmp_threads()
        if self._original:
            # A scheduler warns unless it sees that its optimizer has stepped.
            self._original._opt_called = True  # type: ignore[attr-defined]
        if count_step := self.after_step():
            count_step()
        return loss

    def state_dict(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(
            "optimizer state is not held in memory: engine.save_checkpoint saves it, and "
            "overspill.utils.safe_get_full_optimizer_state reads one parameter's"
        )

    load_state_dict = state_dict
