"""Pages the tensors that torch.utils.checkpoint keeps for the backward pass.

What else autograd saves stays on the device: paging all of it would slow a model without
checkpoints several times over.
"""

import contextlib
import itertools
import sys
import traceback
import weakref
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor

from . import _core
from ._lazy import reach
from ._store import Store

# Libraries choose their kernels, and so their rounding, by an operand's alignment.
_ALIGNMENT_BYTES = 256


class _PagedOut:
    """A tensor's values in the engine, and what it takes to rebuild it with the same layout."""

    _blob: int | None = None

    def __init__(self, store: Store, tensor: Tensor) -> None:
        self._store, self._dtype = store, tensor.dtype
        self._shape, self._strides, self._reach = tensor.shape, tensor.stride(), reach(tensor)
        self._offset = int(tensor.storage_offset()) % (_ALIGNMENT_BYTES // tensor.itemsize)
        self._original, self._version = weakref.ref(tensor), tensor._version
        size_bytes = self._reach * tensor.itemsize
        store.drop_abandoned_blobs()
        self._blob = _core.blob_put(store.handle, tensor.data_ptr(), size_bytes, store.stream())
        store.note_paged_out(size_bytes)

    def __del__(self) -> None:
        if self._blob is not None:
            self._store.abandoned_blobs.append(self._blob)

    def holds(self, tensor: Tensor) -> bool:
        return self._original() is tensor and self._version == tensor._version

    def unpack(self) -> Tensor:
        store = self._store
        memory = torch.empty(self._offset + self._reach, dtype=self._dtype, device=store.device)
        tensor = memory.as_strided(self._shape, self._strides, self._offset)
        store.drop_abandoned_blobs()
        assert self._blob is not None
        _core.blob_take(store.handle, self._blob, tensor.data_ptr(), store.stream())
        return tensor


class _Kept(NamedTuple):
    """Under hooks, autograd leaves its check for in-place edits to them."""

    tensor: Tensor
    version: int

    def unpack(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                f"a tensor of shape {tuple(self.tensor.shape)} that is needed for gradient "
                "computation has been modified by an inplace operation"
            )
        return self.tensor


def _saved_by_checkpoint() -> bool:
    """PyTorch tells a hook nothing of who saves. The reentrant kind is one call further off."""
    pack = sys._getframe(1)
    # Autograd's own threads have no callers.
    callers = itertools.islice(traceback.walk_stack(pack), 1, 3)
    return any(frame.f_globals is vars(torch.utils.checkpoint) for frame, _ in callers)


class _Hooks(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, store: Store) -> None:
        # A mask that every layer gets is paged once.
        paged: weakref.WeakValueDictionary[int, _PagedOut] = weakref.WeakValueDictionary()

        def pack(tensor: Tensor) -> _PagedOut | _Kept:
            if not (_saved_by_checkpoint() and _is_pageable(tensor, store)):
                return _Kept(tensor.detach(), tensor._version)
            copy = paged.get(id(tensor))
            if copy is None or not copy.holds(tensor):
                copy = paged[id(tensor)] = _PagedOut(store, tensor)
            return copy

        super().__init__(pack, lambda packed: packed.unpack())


def _is_pageable(tensor: Tensor, store: Store) -> bool:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    odd = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
    return tensor.device == store.device and tensor.numel() > 0 and not odd


def paging_checkpoints(
    store: Store, wanted: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """Hooks that are already set, the script's or an outer checkpoint's, take precedence."""
    if not (wanted or store.config.cpu_checkpointing) or not torch.is_grad_enabled():
        return contextlib.nullcontext()
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        return contextlib.nullcontext()
    return _Hooks(store)
