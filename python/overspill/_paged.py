"""What stands in for a paged parameter, its views and its gradient.

These are the parts of a tensor that bypass dispatch. Each gives true values or names the fix.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _core
from ._errors import InputError, UnsupportedError
from ._lazy import NO_MEMORY, LazyTensor, Source
from ._store import Slot, Store

_autograd_grad: Any = torch._C.TensorBase.grad
_tensor_data: Any = torch._C.TensorBase.data


class PagedTensor(LazyTensor):
    @classmethod
    def whole(cls, source: Source) -> PagedTensor:
        return cls(source, source.whole)

    def _values(self) -> Tensor:
        return self.detach().clone()

    @property
    def grad(self) -> Tensor | None:
        slot = self._source.slot
        if not (self.is_leaf and self.__dict__.get("_is_param") and slot.has_gradient()):
            return _autograd_grad.__get__(self)  # type: ignore[no-any-return]
        source = slot.viewed_gradient() or Source(slot, _core.GRADIENT)
        slot.viewed_gradient = weakref.ref(source)
        return PagedTensor.whole(source)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        slot = self._source.slot
        if not (self.__dict__.get("_is_param") and slot.trained):
            _autograd_grad.__set__(self, gradient)
        elif gradient is None:
            slot.detach_gradient_views()
            slot.factors.clear()
            _core.grad_clear(*slot.key)
        elif gradient.shape != self.shape:
            raise InputError(f"a gradient of {gradient.shape} cannot be one of {self.shape}")
        elif (current := self.grad) is None or not _same_view(current, gradient):
            del current
            slot.detach_gradient_views()
            slot.write(_core.GRADIENT, plain(gradient))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        return _tensor_data.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, values: Tensor) -> None:
        source, slot = self._source, self._source.slot
        if _same_view(self, values):
            return
        if source.part == _core.GRADIENT and self.shape == values.shape == slot.shape:
            self.detach().copy_(values)
        elif not isinstance(self, torch.nn.Parameter):
            raise UnsupportedError("a view of a paged tensor cannot be rebound: use its .copy_()")
        elif not slot.store.committed:
            page_in_place(self, Slot(slot.store, values.shape, values.dtype), values)
            if isinstance(values, PagedTensor):
                self._source.slot.shares_with = weakref.ref(values._source.slot)
        elif (values.shape, values.dtype, values.device) != (slot.shape, slot.dtype, self.device):
            raise UnsupportedError(
                f"a paged {self.dtype} parameter of shape {tuple(self.shape)} on {self.device} "
                f"cannot become {values.dtype} of shape {tuple(values.shape)} on {values.device}: "
                "convert or resize the model before overspill.initialize, or a copy.deepcopy of it"
            )
        else:
            values, former = plain(values), weakref.ref(source)
            self._source = Source(slot)
            if slot.is_lent():
                source.keep()
                del slot.store.loans.views[slot.key[1]]
            del source
            if (still_viewed := former()) is not None and still_viewed.kept is None:
                still_viewed.keep()
            slot.write(_core.WEIGHTS, values)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """torch.nn.utils.parametrize gives a parameter its new values this way."""
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self

    def _no_memory(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(NO_MEMORY)

    data_ptr = untyped_storage = share_memory_ = __dlpack__ = _no_memory

    def numpy(self, *, force: bool = False) -> Any:
        array = self._values().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # an edit of this copy would be lost
        return array

    def tolist(self) -> Any:
        return self._values().tolist()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"paged {self._values()!r}"

    def __format__(self, specification: str) -> str:
        return format(self._values(), specification)

    def _plain_twin(self) -> Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self._values(), self.requires_grad)
        return self._values().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_twin().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = self._plain_twin()
        extras = {
            k: v for k, v in self.__dict__.items() if k not in ("_source", "_recipe", "_is_param")
        }
        twin.__dict__.update(copy.deepcopy(extras, memo))
        # Under zero.Init, layers made by copying must be paged like the rest.
        store = self._source.slot.store
        if isinstance(twin, torch.nn.Parameter) and not store.committed:
            page_in_place(twin, Slot(store, twin.shape, twin.dtype), twin)
        return twin


def plain(tensor: Tensor) -> Tensor:
    return tensor._values() if isinstance(tensor, PagedTensor) else tensor


def _same_view(tensor: Tensor, other: Tensor) -> bool:
    if not (isinstance(tensor, PagedTensor) and isinstance(other, PagedTensor)):
        return False
    return tensor._source is other._source and tensor._recipe == other._recipe


def is_whole(tensor: Tensor) -> bool:
    """Whether the tensor is a slot's weights, not some other view of the slot."""
    if not isinstance(tensor, PagedTensor):
        return False
    source = tensor._source
    live = source.part == _core.WEIGHTS and source.kept is None
    return live and tensor._recipe == source.whole


def check_held(parameters: Iterable[tuple[str, Tensor]], store: Store) -> None:
    for name, parameter in parameters:
        if not (isinstance(parameter, PagedTensor) and parameter._source.slot.store is store):
            raise InputError(
                f"{name} is not this engine's: it was added or replaced after initialize, as by "
                "load_state_dict(assign=True), or the model has been initialised again"
            )


def page_in_place(parameter: Tensor, slot: Slot, values: Tensor) -> None:
    """Fills `slot` with `values` and turns the parameter into its stand-in.

    The object stays the same, so ties, optimizers and other references to it hold.
    """
    slot.write(_core.WEIGHTS, plain(values))
    with torch.inference_mode(False):
        source = Source(slot)
        paged = PagedTensor.whole(source).requires_grad_(parameter.requires_grad)
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    # As torch.utils.swap_tensors, which refuses the weak references that nn.LSTM holds.
    torch._C._swap_tensor_impl(parameter, paged)
    paged.__class__, parameter.__class__ = type(parameter), PagedTensor
    parameter.__dict__.update(_source=source, _recipe=source.whole, _is_param=True)
    # Setting them again attaches them to the new autograd state.
    parameter._backward_hooks, parameter._post_accumulate_grad_hooks = hooks
    del paged  # it has the old storage
    slot.store.note_paged_out(slot.size_bytes)


def take_gradient(parameter: Tensor) -> None:
    """Moves the gradient that autograd has just left on a parameter into the engine."""
    gradient = _autograd_grad.__get__(parameter)
    assert isinstance(parameter, PagedTensor)
    slot = parameter._source.slot
    if gradient is None or not slot.trained:
        return
    _autograd_grad.__set__(parameter, None)
    if not (type(gradient) is Tensor and gradient.layout is torch.strided):
        gradient = plain(gradient).detach().to_dense()
    if gradient.dtype is not slot.dtype or not gradient.is_contiguous():
        gradient = gradient.detach().to(slot.dtype).contiguous()
    slot.store.calm = None
    _core.grad_add(*slot.key, gradient.data_ptr(), slot.store.stream())
    slot.factors.add(slot.store.backward_factor)
    slot.store.sync_after_backward()
