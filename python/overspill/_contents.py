"""A model's state in the terms of the C library's checkpoint calls."""

import array
import ctypes
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _core
from ._errors import InputError, UnsupportedError
from ._gathered import GatheredTensor
from ._paged import PagedTensor, check_held, is_whole, plain
from ._progress import Progress
from ._store import Store

_TYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.float32: "F32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_DTYPES = {name: dtype for dtype, name in _TYPES.items()}

Extras = dict[tuple[int, str], Tensor]
"""By kind and name."""


def _type_of(name: str, tensor: Tensor) -> str:
    if tensor.dtype not in _TYPES or tensor.layout != torch.strided:
        raise UnsupportedError(f"safetensors cannot hold {name}: {tensor.dtype}, {tensor.layout}")
    return _TYPES[tensor.dtype]


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _copy_extras(described: list["_core.Extra"]) -> Extras:
    extras: Extras = {}
    for kind, name, type_name, shape, address in described:
        copy = torch.empty(array.array("q", shape).tolist(), dtype=_DTYPES[type_name], device="cpu")
        ctypes.memmove(copy.data_ptr(), address, copy.nbytes)
        extras[kind, name] = copy
    return extras


def _check_resumable(module: nn.Module, store: Store) -> None:
    """Any other parameter would pass for a buffer, and lose its optimizer state."""
    check_held(module.named_parameters(), store)
    if any(isinstance(parameter, GatheredTensor) for parameter in module.parameters()):
        raise InputError("a checkpoint cannot be saved or loaded inside zero.GatheredParameters")


class Contents:
    """A module's `state_dict`, as the store's tensors, other tensors, and other values."""

    def __init__(self, module: nn.Module, store: Store, resumable: bool = True) -> None:
        self._store = store
        self._entries: list[tuple[str, int, str | None]] = []
        self.buffers: dict[str, Tensor] = {}
        self.values: dict[str, Any] = {}
        state = dict(module.state_dict(keep_vars=True))
        # A hook may leave parameters out, and their training would be lost.
        listed = set(map(id, state.values()))
        state |= {name: p for name, p in module.named_parameters() if id(p) not in listed}
        if resumable:
            _check_resumable(module, store)
        for name, value in state.items():
            slot = value._source.slot if isinstance(value, PagedTensor) else None
            if slot and slot.store is store and is_whole(value):
                element_type = _type_of(name, value) if slot.opaque else None
                self._entries.append((name, slot.key[1], element_type))
            elif isinstance(value, Tensor):
                self.buffers[name] = value
            else:
                self.values[name] = value

    def buffer_extras(self) -> Extras:
        return {(_core.EXTRA_BUFFER, name): buffer for name, buffer in self.buffers.items()}

    def call(
        self,
        function: Callable[..., None],
        path: str | os.PathLike[str],
        tag: object = None,
        *,
        extras: Extras | None = None,
        skip_frozen: bool = False,
        keep_latest: bool = False,
        weights_only: bool = False,
        partial: bool = False,
        accept: Callable[[str, Extras], None] = lambda folder, extras: None,
    ) -> None:
        """Runs save, load or export. An exception from `accept` refuses a load on every rank."""
        described, alive = [], []
        for (kind, name), tensor in (extras or {}).items():
            type_name, shape = _type_of(name, tensor), array.array("q", tensor.shape).tobytes()
            alive.append(plain(tensor).detach().cpu().resolve_conj().resolve_neg().contiguous())
            described.append((kind, name, type_name, shape, alive[-1].data_ptr()))

        def objection(folder: bytes, found: list["_core.Extra"]) -> bytes | None:
            try:
                accept(os.fsdecode(folder), _copy_extras(found))
            except Exception as error:
                return str(error).encode(errors="replace")
            return None

        flags = skip_frozen, keep_latest, weights_only, partial
        self._store.loans.await_readers()
        with Progress() as progress:
            function(
                self._store.handle,
                os.fsencode(os.path.expanduser(path)),
                None if tag is None else os.fsencode(str(tag)),
                (self._entries, described, *flags, progress.show, objection),
            )
