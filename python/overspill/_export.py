"""A model's whole weights, without holding them in memory."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _core
from ._contents import Contents
from ._errors import logger

if TYPE_CHECKING:
    from ._engine import Engine


def _room_for(sizes: list[int], folder: str | None) -> list[memoryview]:
    """In a nameless file, whose pages the kernel can give up, or with no folder in memory."""
    spans = [-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes]
    if folder is None:
        rest = memoryview(mmap.mmap(-1, sum(spans) + 1))
    else:
        with tempfile.TemporaryFile(dir=folder) as file:
            # A full disk must be an error now, not a signal later.
            os.posix_fallocate(file.fileno(), 0, sum(spans) + 1)
            rest = memoryview(mmap.mmap(file.fileno(), 0))
    rooms = []
    for size, span in zip(sizes, spans, strict=True):
        rooms.append(rest[:size])
        rest = rest[span:]
    return rooms


def _copy_into(room: memoryview, tensor: Tensor) -> Tensor:
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return torch.frombuffer(room, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def _copy_state(engine: Engine, skip_frozen: bool, folder: str | None) -> dict[str, Any]:
    state = engine.module.state_dict(keep_vars=True)
    for name, value in list(state.items()):
        if skip_frozen and isinstance(value, torch.nn.Parameter) and not value.requires_grad:
            del state[name]
    tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
    rooms = _room_for([tensor.nbytes for tensor in tensors.values()], folder)
    copies = dict(zip(tensors, map(_copy_into, rooms, tensors.values()), strict=True))
    for name, value in state.items():
        state[name] = copies.get(id(value), value)
    return state


def consolidated_state_dict(
    engine: Engine, exclude_frozen_parameters: bool = False
) -> dict[str, Any] | None:
    """The `state_dict` on rank 0, backed by the swap drive if there is one. Ties are kept.

    Every rank must call it.
    """
    try:
        if engine.global_rank != 0:
            return None
        return _copy_state(engine, exclude_frozen_parameters, engine.stats()["swap_folder"])
    finally:
        engine._store.sync()


def _save_pickle(engine: Engine, path: str, skip_frozen: bool) -> None:
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name}.partial")
    try:
        with open(partial, "wb") as file:
            torch.save(_copy_state(engine, skip_frozen, folder), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


def save_16bit_model(
    engine: Engine,
    save_dir: str | os.PathLike[str],
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Writes the weights as safetensors, or for any other suffix as `torch.save` does.

    Every rank must call it. Returns whether the config allowed it.
    """
    if engine._config.stage == 3 and not engine._config.gather_16bit_weights:
        logger.warning(
            "the model is not saved, since stage3_gather_16bit_weights_on_model_save is false; set "
            "it, or use save_checkpoint and `overspill checkpoint export`"
        )
        return False
    path = os.path.abspath(os.path.join(os.path.expanduser(save_dir), save_filename))
    if path.endswith(".safetensors"):
        contents = Contents(engine.module, engine._store)
        extras = contents.buffer_extras()
        contents.call(_core.export, path, extras=extras, skip_frozen=exclude_frozen_parameters)
        return True
    try:
        if engine.global_rank == 0:
            _save_pickle(engine, path, exclude_frozen_parameters)
    finally:
        engine._store.sync()
    return True
