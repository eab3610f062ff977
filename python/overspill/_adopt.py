"""Takes a model's parameters into a store."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from . import _core
from ._config import DTYPE_CODES, Config
from ._distributed import from_all_ranks
from ._errors import InputError, RankError, UnsupportedError
from ._paged import PagedTensor, is_whole, page_in_place
from ._progress import Progress
from ._recurrent import keep_weights_apart
from ._store import Slot, Store, default_device


def can_page(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and not (parameter.is_meta or parameter.is_sparse)


def _holds_layers(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.ModuleList) for inner in module.modules())


def _units(module: nn.Module, in_stack: bool = False) -> Iterator[Iterable[nn.Parameter]]:
    """A unit is an item of a list of layers or of parameters, or else one module's own."""
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    if isinstance(module, nn.ParameterList | nn.ParameterDict):
        yield from ([parameter] for parameter in module.parameters(recurse=False))
    elif in_stack and not is_stack and not _holds_layers(module):
        yield module.parameters()
        return
    else:
        yield module.parameters(recurse=False)
    for child in module.children():
        yield from _units(child, is_stack)


def _check_kinds(parameters: dict[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        if parameter.is_meta:
            raise InputError(
                f"{name} is on the meta device, so it has no values: build the model under "
                "overspill.zero.Init instead"
            )
        if not (isinstance(parameter, PagedTensor) or can_page(parameter)):
            raise UnsupportedError(
                f"{name} is a {type(parameter).__name__} with layout {parameter.layout}; only "
                "plain, initialised, dense parameters can be paged, and no quantised ones"
            )


def _stretch_of(parameter: Tensor) -> tuple[int, int, int]:
    """Whose memory it is in, or would be if it were not paged, and from which byte to which."""
    owner = 0
    if isinstance(parameter, PagedTensor):
        slot = parameter._source.slot
        owner = id(slot.shares_with() or slot)
        start = int(parameter.storage_offset()) * parameter.itemsize
    else:
        start = parameter.data_ptr()
    # Strided parameters may interleave without touching.
    return owner, start, start + (parameter.nbytes if parameter.is_contiguous() else 1)


def _check_apart(parameters: dict[str, nn.Parameter]) -> None:
    stretches = sorted((*_stretch_of(p), name) for name, p in parameters.items() if p.numel())
    for (owner, _, end, name), (next_owner, start, _, other) in itertools.pairwise(stretches):
        trained = parameters[name].requires_grad or parameters[other].requires_grad
        if owner == next_owner and start < end and trained:
            raise UnsupportedError(
                f"{name} and {other} are two parameters over the same memory: tie them by "
                "assigning one Parameter to both"
            )


def _check_same_buffers(model: nn.Module) -> None:
    own = [f"{name} ({b.dtype}, {[*b.shape]})" for name, b in model.named_buffers()]
    first, *others = from_all_ranks(own)
    for number, theirs in enumerate(others, 1):
        for expected, found in itertools.zip_longest(first, theirs, fillvalue="no more"):
            if expected != found:
                raise RankError(
                    f"the ranks disagree on their buffers: rank 0 has {expected}, but rank "
                    f"{number} has {found}"
                )


def _device_for(parameters: list[nn.Parameter], config: Config) -> torch.device:
    """A model on a GPU stays there. One on the CPU goes to this rank's GPU, if it has one."""
    default = default_device()
    places = {p.device for p in parameters if p.device.type != "cpu"}
    if len(places) > 1 or any(place.type != "cuda" for place in places):
        raise UnsupportedError(
            f"the model is on {', '.join(sorted(map(str, places)))}, but an engine uses one NVIDIA "
            "GPU or the CPU: build the model on the CPU, and start one rank for each GPU"
        )
    if config.ranks > 1 and places - {default}:
        raise InputError(
            f"the model is on {places.pop()}, but this rank's GPU is {default}: leave the model on "
            "the CPU, and initialize moves it"
        )
    return places.pop() if places else default


def _stores_holding(parameters: Iterable[nn.Parameter]) -> list[Store]:
    """In the same order on every rank."""
    return [*dict.fromkeys(p._source.slot.store for p in parameters if isinstance(p, PagedTensor))]


def _store_for(parameters: list[nn.Parameter], config: Config) -> Store:
    """The store that zero.Init filled, if the config suits it, or else a new one."""
    for store in _stores_holding(parameters):
        if not store.committed:
            try:
                _core.configure(store.handle, config.handle)
            except InputError:
                continue
            store.config = config
            return store
    return Store(config, _device_for(parameters, config))


def _join_ranks(model: nn.Module, store: Store) -> None:
    for buffer in model.buffers():
        first = buffer.detach().contiguous()
        torch.distributed.broadcast(first.view(-1).view(torch.uint8), 0)
        buffer.detach().copy_(first)
    if store.config.stage == 3:
        model.register_forward_pre_hook(_enter_forward)
        model.register_forward_hook(_leave_forward, always_call=True)


def _stores_of(model: nn.Module) -> list[Store]:
    """Looked up, not bound into the hooks, so that a copy of the model takes no engine along."""
    first = next(model.parameters(), None)
    return [first._source.slot.store] if isinstance(first, PagedTensor) else []


def _enter_forward(model: nn.Module, inputs: object) -> None:
    for store in _stores_of(model):
        store.forward_depth += 1


def _leave_forward(model: nn.Module, inputs: object, output: object) -> None:
    for store in _stores_of(model):
        store.forward_depth -= 1
        # No output means that the pass raised an exception.
        if store.forward_depth == 0 and output is not None:
            store.sync()


def adopt(model: nn.Module, groups: dict[Tensor, int], config: Config) -> Store:
    """Pages the model. If the job is refused, the model is left as it was."""
    parameters = dict(model.named_parameters())
    _check_kinds(parameters)
    _check_apart(parameters)
    strangers = groups.keys() - parameters.values()
    if strangers:
        raise InputError(
            f"the optimizer has {len(strangers)} parameters that are not in the model, such as "
            f"one of shape {tuple(strangers.pop().shape)}"
        )
    store = _store_for([*parameters.values()], config)
    if config.ranks > 1:
        _check_same_buffers(model)
    units = {p: number for number, unit in enumerate(_units(model), 1) for p in unit}
    # Adapters on a frozen 16-bit base are in fp32 on purpose.
    adapted = any(p.dtype == config.dtype and not p.requires_grad for p in parameters.values())

    slots: dict[nn.Parameter, Slot] = {}
    for name, parameter in parameters.items():
        keeps = adapted and parameter.dtype == torch.float32 and parameter.requires_grad
        dtype = parameter.dtype if keeps else config.dtype_for(parameter)
        frozen = not (parameter.requires_grad and parameter in groups)
        if not frozen and dtype not in DTYPE_CODES:
            raise UnsupportedError(f"{name} is {dtype}; only fp32, bf16 and fp16 can be trained")
        slot = parameter._source.slot if isinstance(parameter, PagedTensor) else None
        if not (slot and slot.store is store and slot.dtype == dtype and is_whole(parameter)):
            slot = slots[parameter] = Slot(store, parameter.shape, dtype)
        slot.name, slot.unit = name, units[parameter]
        slot.assign(groups.get(parameter, 0), frozen)
    store.commit()

    former_stores = _stores_holding(slots)
    with Progress() as progress:
        for done, (parameter, slot) in enumerate(slots.items()):
            progress.show("paging the model", done / len(slots))
            page_in_place(parameter, slot, parameter)
    for former in former_stores:
        if former.retired and former.slot_count == 0:
            former.close()
    store.drop_abandoned()
    for module in model.modules():
        keep_weights_apart(module, store.device)
        for name, buffer in module.named_buffers(recurse=False):
            # Buffers keep their dtype, but batch norm wants its statistics in that of its weights.
            follows = isinstance(module, _NormBase) and module.affine and buffer.is_floating_point()
            moved = buffer.to(store.device, module.weight.dtype if follows else None)  # type: ignore[arg-type]
            # One that is expanded could not take another rank's values, or a checkpoint's.
            expanded = moved.layout is torch.strided and 0 in moved.stride()
            setattr(module, name, moved.contiguous() if expanded else moved)
    if config.ranks > 1:
        _join_ranks(model, store)
    return store
