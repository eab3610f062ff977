"""A tensor without storage, and how operators run on it.

Its sizes, strides and offset are a recipe that is applied to the engine's bytes for the length of
one operator, so what autograd saves of it costs no memory.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from . import _core
from ._errors import InputError, UnsupportedError
from ._loans import forbid_access, may_borrow
from ._store import Slot

aten = torch.ops.aten

NO_MEMORY = (
    "a paged tensor has no memory of its own: use its .clone(), or engine.module_state_dict() for "
    "a whole model, as in model.save_pretrained(folder, state_dict=engine.module_state_dict())"
)

_DRAWS = {aten.normal_, aten.uniform_}
# Operators that need not read their target first.
_OVERWRITERS = {aten.copy_, aten.fill_, aten.zero_, *_DRAWS}


class Recipe(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Recipe:
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on(self, array: Tensor, first_byte: int = 0) -> Tensor:
        """Applies it to a flat array that starts `first_byte` into the source."""
        offset = max(self.offset - first_byte // self.dtype.itemsize, 0)
        if array.dtype is not self.dtype:
            array = array.view(self.dtype)
        return array.as_strided(self.shape, self.strides, offset)


class Source:
    """The array behind a paged tensor and all of its views."""

    # Once the parameter has moved on to other weights or gradients, old views keep theirs here.
    kept: Tensor | None = None
    _address: int | None = None

    def __init__(self, slot: Slot, part: int = _core.WEIGHTS) -> None:
        self.slot, self.part = slot, part
        self._leased: dict[Recipe, Tensor] = {}

    @functools.cached_property
    def outline(self) -> Tensor:
        """The array without its values, to work views out on."""
        slot = self.slot
        with torch.inference_mode(False):
            return torch.empty(slot.shape.numel(), dtype=slot.dtype_of(self.part), device="meta")

    @functools.cached_property
    def whole(self) -> Recipe:
        return Recipe.of(self.outline.view(self.slot.shape))

    def at(self, address: int) -> Tensor:
        """The leased weights as a flat array. They tend to come back to the same address."""
        if address != self._address:
            with torch.inference_mode(False):
                slot = self.slot
                self._array = slot.store.borrow(address, slot.size_bytes).view(slot.dtype)
            self._leased, self._address = {}, address
        return self._array

    def view_at(self, address: int, recipe: Recipe) -> Tensor:
        """A pass uses few views of a weight, and the same ones every time."""
        array = self.at(address)
        view = self._leased.get(recipe)
        if view is None:
            if len(self._leased) >= 4:
                self._leased.clear()
            with torch.inference_mode(False):
                view = self._leased[recipe] = recipe.on(array)
        return view

    def keep(self) -> None:
        slot = self.slot
        self.kept = slot.read(self.part).to(slot.store.device)
        if self.part == _core.WEIGHTS and slot.is_lent():
            slot.store.loans.redirect(slot.key[1], self.kept.view(torch.uint8))

    def stop_keeping(self) -> None:
        slot, self.kept = self.slot, None
        if slot.is_lent():
            slot.store.loans.redirect(slot.key[1], slot.resident_bytes())


_Lazy = TypeVar("_Lazy", bound="LazyTensor")


class LazyTensor(Tensor):
    _source: Source
    _recipe: Recipe  # asking the tensor for it would be much of an operator's cost

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[_Lazy], source: Source, recipe: Recipe) -> _Lazy:
        self = Tensor._make_wrapper_subclass(
            cls, *recipe[:3], dtype=recipe.dtype, device=source.slot.store.device
        )
        # C++ that gets round dispatch, as after `other.data = self`, would read address 0.
        forbid_access(self, NO_MEMORY)
        self._source, self._recipe = source, recipe
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _handler_for(func)(func, args, kwargs or {})

    def _sibling(self, recipe: Recipe) -> Tensor:
        """Another view of the same source."""
        if not torch.is_inference_mode_enabled():
            return type(self)(self._source, recipe)
        with torch.inference_mode(self.is_inference()):
            return type(self)(self._source, recipe)


# torch.compile runs operators on paged tensors as they are, and must not trace how.
_frames: Any = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(
    LazyTensor.__torch_dispatch__.__code__,
    _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP),
)

_Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def _handler_for(func: Any) -> _Handler:
    if func is aten.detach.default:
        return lambda func, args, kwargs: args[0]._sibling(args[0]._recipe)
    if func is aten.t.default:
        return _transpose
    if torch.Tag.inplace_view in func.tags:
        return _refuse_reshape
    if func.overloadpacket in _DRAWS:
        return _draw
    if func.name().startswith("aten::_foreach_"):
        return _one_by_one
    # Inference mode hands these over whole, and some of them are views only sometimes.
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
        return lambda func, args, kwargs: func.decompose(*args, **kwargs)
    if func.is_view:
        return _view
    return _read if _is_simple(func) else _compute


def _is_simple(func: Any) -> bool:
    """Whether it only reads, returns one tensor, and takes tensors one by one and by position."""
    schema = func._schema
    nested = (a for a in schema.arguments if a.kwarg_only or "List" in str(a.type))
    if any("Tensor" in str(a.type) for a in nested) or schema.is_mutable:
        return False
    return [str(result.type) for result in schema.returns] == ["Tensor"]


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


def _lazy_in(value: Any) -> list[LazyTensor]:
    found: list[LazyTensor] = []
    _map(value, LazyTensor, found.append)
    return found


def _view(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base, *rest = args
    views = func(base._recipe.on(base._source.outline), *rest, **kwargs)
    # A recipe cannot say "conjugated" or "negated".
    if isinstance(views, Tensor) and (views.is_conj() or views.is_neg()):
        return func(base.clone(), *rest, **kwargs)
    return _map(views, Tensor, lambda view: base._sibling(Recipe.of(view)))


@functools.lru_cache(maxsize=1024)
def _transposed(recipe: Recipe) -> Recipe:
    return Recipe.of(recipe.on(torch.empty(0, dtype=recipe.dtype, device="meta")).t())


def _transpose(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Every linear layer begins with this. Nothing but the frame tells who is asking."""
    base: LazyTensor = args[0]
    source = base._source
    if may_borrow(sys._getframe(1).f_back) and base._recipe == source.whole:
        if _can_lease(source, source.slot) and source.slot.is_resident:
            return source.slot.lend().t()
    return base._sibling(_transposed(base._recipe))


def _one_by_one(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The lists of a foreach operator may span the model, which must not be in memory at once."""
    count = len(args[0])
    results: list[Tensor] = []
    # These overloads take a tensor that holds one number for each item.
    packed = func._schema.arguments[-1].name == "scalars" and isinstance(args[-1], Tensor)
    if packed:
        func, args = func.overloadpacket.ScalarList, (*args[:-1], args[-1].tolist())
    if any(type(a) is list and len(a) != count for a in args):
        raise InputError(f"the lists given to {func} differ in length")
    for i in range(count):
        item = tuple(a[i : i + 1] if type(a) is list else a for a in args)
        results += (_compute(func, item, kwargs) if _lazy_in(item) else func(*item, **kwargs)) or []
    return results if func._schema.returns else None


def _draw(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Random numbers depend on the dtype, so draw them as a build without zero.Init would."""
    target, *rest = args
    slot = target._source.slot
    if slot.store.committed or slot.built_as is None:
        return _compute(func, args, kwargs)
    values = func(torch.empty_like(target, dtype=slot.built_as), *rest, **kwargs)
    return _compute(aten.copy_.default, (target, values), {})


@functools.cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    # Batch norm updates its statistics, which may be parameters, without declaring it.
    undeclared = () if "backward" in func.name() else ("running_mean", "running_var")
    return [
        (i, argument.name)
        for i, argument in enumerate(func._schema.arguments)
        if argument.name in undeclared or (argument.alias_info and argument.alias_info.is_write)
    ]


class _Array(NamedTuple):
    """A source's values, or a stretch of them, for the length of one operator."""

    values: Tensor
    first_byte: int = 0


def reach(view: Tensor) -> int:
    """How many elements of memory lie from a view's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))


def _copy_out(source: Source, views: list[LazyTensor], overwritten: bool) -> _Array:
    """Copies the stretch of a source that the views touch."""
    slot, dtype = source.slot, source.slot.dtype_of(source.part)
    first, end = 0, slot.shape.numel()
    if all(view.dtype == dtype and view.numel() > 0 for view in views):
        first = min(int(view.storage_offset()) for view in views)
        end = max(int(view.storage_offset()) + reach(view) for view in views)
    if overwritten and len(views) == 1 and views[0].is_contiguous():
        if views[0].dtype == dtype and views[0].numel() == end - first:
            values = torch.empty(end - first, dtype=dtype, device=slot.store.device)
            return _Array(values, first * dtype.itemsize)
    values = slot.read(source.part, first, end - first).to(slot.store.device)
    return _Array(values, first * dtype.itemsize)


def _can_lease(source: Source, first: Slot) -> bool:
    """The window is sure to hold one unit, and no more."""
    slot = source.slot
    in_unit = slot.store is first.store and slot.unit == first.unit
    return (
        in_unit and source.part == _core.WEIGHTS and source.kept is None and slot.store.may_lease()
    )


def _outliving(result: Tensor, leased: list[LazyTensor], addresses: list[int]) -> Tensor:
    """A few operators return a view without declaring it. It must not outlive the lease."""
    if type(result) is Tensor and result.layout is torch.strided:
        address = result.untyped_storage().data_ptr()
        if address and address in addresses:
            return leased[addresses.index(address)]._sibling(Recipe.of(result))
    return result


def _with_leases(views: list[LazyTensor], run: Callable[[list[int]], Any]) -> Any:
    store = views[0]._source.slot.store
    ids = [view._source.slot.id for view in views]
    return _core.with_leases(store.handle, ids, store.stream(), run)  # type: ignore[arg-type]


def _read(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A short cut through `_compute` for the simple operators that make up most of a pass."""
    views, places = [], []
    for place, argument in enumerate(args):
        if isinstance(argument, LazyTensor):
            views.append(argument)
            places.append(place)
            if not _can_lease(argument._source, views[0]._source.slot):
                return _compute(func, args, kwargs)

    def run(addresses: list[int]) -> Tensor:
        bound = [*args]
        for i, view in enumerate(views):
            bound[places[i]] = view._source.view_at(addresses[i], view._recipe)
        return _outliving(func._op(*bound, **kwargs), views, addresses)

    return _with_leases(views, run)


def _compute(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator on one unit's leased weights. Edits, and all else, go through a copy."""
    views: dict[Source, list[LazyTensor]] = {}
    for view in _lazy_in((args, kwargs)):
        views.setdefault(view._source, []).append(view)
    targets = [args[i] if i < len(args) else kwargs.get(n) for i, n in _written_arguments(func)]
    edited = {view._source for view in _lazy_in(targets)}

    first = next(iter(views)).slot
    arrays: dict[Source, _Array] = {}
    leased: list[LazyTensor] = []
    for source, its_views in views.items():
        if source.kept is not None:
            arrays[source] = _Array(source.kept)
        elif source not in edited and _can_lease(source, first):
            leased.append(its_views[0])
        else:
            overwritten = source in edited and func.overloadpacket in _OVERWRITERS
            arrays[source] = _copy_out(source, its_views, overwritten)

    stand_ins: dict[int, LazyTensor] = {}

    def bind(view: LazyTensor) -> Tensor:
        bound = view._recipe.on(*arrays[view._source])
        stand_ins[id(bound)] = view
        return bound

    def run(addresses: list[int]) -> Any:
        def unbind(result: Tensor) -> Tensor:
            if edited and id(result) in stand_ins:
                return stand_ins[id(result)]
            return _outliving(result, leased, addresses)

        for view, address in zip(leased, addresses, strict=True):
            arrays[view._source] = _Array(view._source.at(address))
        bound_args, bound_kwargs = _map((args, kwargs), LazyTensor, bind)
        return _map(func(*bound_args, **bound_kwargs), Tensor, unbind)

    results = _with_leases(leased, run) if leased else run([])
    for source in edited:
        if source.kept is None:
            values, first_byte = arrays[source]
            source.slot.write(source.part, values, first_byte // values.dtype.itemsize)
    return results
