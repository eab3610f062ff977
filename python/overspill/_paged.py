"""The tensor subclass that stands in for a paged parameter, its views and its gradient.

It has no storage. Its sizes, strides and offset are a recipe that is applied to the engine's bytes
for the length of one operator, so what autograd saves of it costs no memory.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from . import _core
from ._errors import InputError, UnsupportedError
from ._store import Slot

aten = torch.ops.aten

# Operators that need not read their target first.
_OVERWRITERS = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}

_autograd_grad: Any = torch._C.TensorBase.grad
_tensor_data: Any = torch._C.TensorBase.data


class Source:
    """The array behind a paged tensor and all of its views."""

    # Once `.data =` has moved the parameter on, its old views keep their values here.
    kept: Tensor | None = None

    def __init__(self, slot: Slot, part: int = _core.WEIGHTS) -> None:
        self.slot, self.part = slot, part

    @functools.cached_property
    def outline(self) -> Tensor:
        """The array without its values, to work views out on."""
        slot = self.slot
        with torch.inference_mode(False):
            return torch.empty(slot.shape.numel(), dtype=slot.dtype_of(self.part), device="meta")


class PagedTensor(Tensor):
    _source: Source

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, source: Source, like: Tensor) -> PagedTensor:
        self = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=source.slot.store.device,
        )
        self._source = source
        return self

    @classmethod
    def whole(cls, source: Source) -> PagedTensor:
        return cls(source, source.outline.view(source.slot.shape))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _handler_for(func)(func, args, kwargs or {})

    def _on(self, array: Tensor, first_byte: int = 0) -> Tensor:
        """Applies the recipe to a flat array that starts `first_byte` into the source."""
        offset = int(self.storage_offset()) - first_byte // self.dtype.itemsize
        return array.view(self.dtype).as_strided(self.shape, self.stride(), max(offset, 0))

    def _values(self) -> Tensor:
        return self.detach().clone()

    # What follows would bypass dispatch.

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        if self.is_leaf and self.__dict__.get("_is_param") and self._source.slot.has_gradient():
            return PagedTensor.whole(Source(self._source.slot, _core.GRADIENT))
        return _autograd_grad.__get__(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        slot = self._source.slot
        if not (self.__dict__.get("_is_param") and slot.trained):
            _autograd_grad.__set__(self, gradient)
        elif gradient is None:
            _core.grad_clear(*slot.key)
        elif gradient.shape != self.shape:
            raise InputError(f"a gradient of {gradient.shape} cannot be one of {self.shape}")
        else:
            slot.write(_core.GRADIENT, plain(gradient))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return _tensor_data.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, values: Tensor) -> None:
        source, slot = self._source, self._source.slot
        if _same_view(self, values):
            return
        if source.part == _core.GRADIENT or not is_whole(self):
            self.detach().copy_(values)
        elif not slot.store.committed:
            page_in_place(self, Slot(slot.store, values.shape, values.dtype), values)
        elif (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise UnsupportedError(
                f"a paged {self.dtype} parameter of shape {tuple(self.shape)} on {self.device} "
                f"cannot become {values.dtype} of shape {tuple(values.shape)} on {values.device}: "
                "convert or resize the model before overspill.initialize, or a copy.deepcopy of it"
            )
        else:
            values, former = plain(values), weakref.ref(source)
            self._source = Source(slot)
            del source
            if (still_viewed := former()) is not None:
                still_viewed.kept = slot.read(_core.WEIGHTS).to(self.device)
            slot.write(_core.WEIGHTS, values)

    def _no_memory(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(
            "a paged tensor has no memory of its own: use its .clone(), or "
            "engine.module_state_dict() for a whole model, as in "
            "model.save_pretrained(folder, state_dict=engine.module_state_dict())"
        )

    data_ptr = untyped_storage = share_memory_ = __dlpack__ = _no_memory

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return self._values().tolist()

    def __repr__(self, *, tensor_contents: object = None) -> str:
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
        extras = {k: v for k, v in self.__dict__.items() if k not in ("_source", "_is_param")}
        twin.__dict__.update(copy.deepcopy(extras, memo))
        # Under zero.Init, layers made by copying must be paged like the rest.
        store = self._source.slot.store
        if isinstance(twin, torch.nn.Parameter) and not store.committed:
            page_in_place(twin, Slot(store, twin.shape, twin.dtype), twin)
        return twin


def plain(tensor: Tensor) -> Tensor:
    return tensor._values() if isinstance(tensor, PagedTensor) else tensor


def _recipe(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _same_view(tensor: PagedTensor, other: Tensor) -> bool:
    if not isinstance(other, PagedTensor) or _recipe(tensor) != _recipe(other):
        return False
    return tensor._source is other._source


def is_whole(tensor: PagedTensor) -> bool:
    """Whether the tensor is its slot's weights, not some other view of the slot."""
    source, slot = tensor._source, tensor._source.slot
    live = source.part == _core.WEIGHTS and source.kept is None
    return live and _recipe(tensor) == _recipe(source.outline.view(slot.shape))


def page_in_place(parameter: Tensor, slot: Slot, values: Tensor) -> None:
    """Fills `slot` with `values` and turns the parameter into its stand-in.

    The object stays the same, so ties, optimizers and other references to it hold.
    """
    slot.write(_core.WEIGHTS, plain(values))
    with torch.inference_mode(False):
        paged = PagedTensor.whole(Source(slot)).requires_grad_(parameter.requires_grad)
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    # As torch.utils.swap_tensors, which refuses the weak references that nn.LSTM holds.
    torch._C._swap_tensor_impl(parameter, paged)
    paged.__class__, parameter.__class__ = type(parameter), PagedTensor
    parameter.__dict__.update(_source=paged._source, _is_param=True)
    # Setting them again attaches them to the new autograd state.
    parameter._backward_hooks, parameter._post_accumulate_grad_hooks = hooks


def take_gradient(parameter: Tensor) -> None:
    """Moves the gradient that autograd has just left on a parameter into the engine."""
    gradient = _autograd_grad.__get__(parameter)
    assert isinstance(parameter, PagedTensor)
    slot = parameter._source.slot
    if gradient is None or not slot.trained:
        return
    _autograd_grad.__set__(parameter, None)
    gradient = plain(gradient).detach().to_dense().to(slot.dtype).contiguous()
    _core.grad_add(*slot.key, gradient.data_ptr(), slot.store.stream())


# ---- Operators ----

_Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def _handler_for(func: Any) -> _Handler:
    if func is aten.detach.default:
        return lambda func, args, kwargs: PagedTensor(args[0]._source, args[0])
    if torch.Tag.inplace_view in func.tags:
        return _refuse_reshape
    # Inference mode hands these over whole, and some of them are views only sometimes.
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
        return lambda func, args, kwargs: func.decompose(*args, **kwargs)
    return _view if func.is_view else _compute


def _refuse_reshape(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
    raise UnsupportedError(f"{func} cannot reshape or rebind a paged tensor: use its .clone()")


def _map(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([_map(item, kind, convert) for item in value])
    if type(value) is dict:
        return {key: _map(item, kind, convert) for key, item in value.items()}
    return value


def _paged_in(value: Any) -> list[PagedTensor]:
    found: list[PagedTensor] = []
    _map(value, PagedTensor, found.append)
    return found


def _view(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = args[0]._source
    views = func(args[0]._on(source.outline), *args[1:], **kwargs)
    return _map(views, Tensor, lambda view: PagedTensor(source, view))


@functools.cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


class _Array(NamedTuple):
    """A source's values, or a stretch of them, for the length of one operator."""

    values: Tensor
    first_byte: int = 0


def _copy_out(source: Source, views: list[PagedTensor], overwritten: bool) -> _Array:
    """Copies the stretch of a source that the views touch."""
    slot, dtype = source.slot, source.slot.dtype_of(source.part)
    first, end = 0, slot.shape.numel()
    if all(view.dtype == dtype and view.numel() > 0 for view in views):
        first = min(int(view.storage_offset()) for view in views)
        end = max(
            int(view.storage_offset())
            + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
            + 1
            for view in views
        )
    if overwritten and len(views) == 1 and views[0].is_contiguous():
        if views[0].dtype == dtype and views[0].numel() == end - first:
            values = torch.empty(end - first, dtype=dtype, device=slot.store.device)
            return _Array(values, first * dtype.itemsize)
    values = slot.read(source.part, first, end - first).to(slot.store.device)
    return _Array(values, first * dtype.itemsize)


def _compute(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator on leased weights. Edits, and all else, go through a copy."""
    views: dict[Source, list[PagedTensor]] = {}
    for view in _paged_in((args, kwargs)):
        views.setdefault(view._source, []).append(view)
    targets = [args[i] if i < len(args) else kwargs.get(n) for i, n in _written_arguments(func)]
    edited = {view._source for view in _paged_in(targets)}

    arrays: dict[Source, _Array] = {}
    to_lease: dict[Any, list[Source]] = {}
    for source, its_views in views.items():
        if source.kept is not None:
            arrays[source] = _Array(source.kept)
        elif source in edited or source.part != _core.WEIGHTS or not source.slot.store.committed:
            overwritten = source in edited and func.overloadpacket in _OVERWRITERS
            arrays[source] = _copy_out(source, its_views, overwritten)
        else:
            to_lease.setdefault(source.slot.store, []).append(source)

    leases = []
    leased_at: dict[int, Source] = {}
    stand_ins: dict[int, PagedTensor] = {}

    def bind(view: PagedTensor) -> Tensor:
        bound = view._on(*arrays[view._source])
        stand_ins[id(bound)] = view
        return bound

    def unbind(result: Tensor) -> Tensor:
        if edited and id(result) in stand_ins:
            return stand_ins[id(result)]
        # A few operators return a view without declaring it. It must not outlive the lease.
        if type(result) is Tensor and result.layout == torch.strided:
            if source := leased_at.get(result.untyped_storage().data_ptr()):
                return PagedTensor(source, result)
        return result

    try:
        for store, sources in to_lease.items():
            lease = store.handle, [source.slot.key[1] for source in sources], store.stream()
            addresses = _core.acquire(*lease)
            leases.append(lease)
            for source, address in zip(sources, addresses, strict=True):
                arrays[source] = _Array(store.borrow(address, source.slot.size_bytes))
                if address:
                    leased_at[address] = source
        bound_args, bound_kwargs = _map((args, kwargs), PagedTensor, bind)
        results = _map(func(*bound_args, **bound_kwargs), Tensor, unbind)
    finally:
        for lease in leases:
            _core.release(*lease)
    for source in edited:
        if source.kept is None:
            values, first_byte = arrays[source]
            source.slot.write(source.part, values, first_byte // values.dtype.itemsize)
    return results
