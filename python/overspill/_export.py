"""A model's whole weights, without holding them in memory."""

from __future__ import annotations

import contextlib
import copy
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _core
from ._contents import Contents
from ._errors import StorageError, logger
from ._paged import PagedTensor
from ._spill import spilled_copy

if TYPE_CHECKING:
    from ._engine import Engine


def _identity(tensor: Tensor) -> object:
    """Equal for entries of a `state_dict` that are tied."""
    return (tensor._source, tensor._recipe) if isinstance(tensor, PagedTensor) else id(tensor)


def _copy_tensors(state: dict[str, Any], kind: type[Tensor], folder: str | None) -> dict[str, Any]:
    copies: dict[object, Tensor] = {}
    copied = copy.copy(state)  # `state` keeps the originals alive, so no id is used twice
    for name, value in state.items():
        if isinstance(value, kind):
            identity = _identity(value)
            if identity not in copies:
                copies[identity] = spilled_copy(value, folder)
            copied[name] = copies[identity]
    return copied


def whole_state(state: dict[str, Any], device: object = None) -> dict[str, Any]:
    """With ordinary tensors for paged ones, backed by the swap drive if there is one."""
    paged = next((value for value in state.values() if isinstance(value, PagedTensor)), None)
    if paged is None:
        return state
    return _copy_tensors(state, PagedTensor, paged._source.slot.store.swap_folder())


def copy_state(module: torch.nn.Module, skip_frozen: bool, folder: str | None) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True)
    for name, value in list(state.items()):
        if skip_frozen and isinstance(value, torch.nn.Parameter) and not value.requires_grad:
            del state[name]
    return _copy_tensors(state, Tensor, folder)


def _embeddings_of(model: Any, side: str) -> set[Tensor]:
    try:
        return set(getattr(model, f"get_{side}_embeddings")().parameters())
    except (AttributeError, NotImplementedError):  # it has none
        return set()


def adapter_state(model: Any) -> dict[str, Any]:
    """A peft model's `state_dict` without its frozen base, but with what else peft may save:
    frozen adapters, and embeddings, which may have been resized."""
    kept = _embeddings_of(model, "input") | _embeddings_of(model, "output")
    unwanted = {
        name
        for name, p in model.named_parameters(remove_duplicate=False)
        if not (p.requires_grad or p in kept or model.peft_config.keys() & name.split("."))
    }
    return {name: value for name, value in model.state_dict().items() if name not in unwanted}


def consolidated_state_dict(
    engine: Engine, exclude_frozen_parameters: bool = False
) -> dict[str, Any] | None:
    """The `state_dict` on rank 0, backed by the swap drive if there is one. Ties are kept.

    Every rank must call it.
    """
    try:
        if engine.global_rank != 0:
            return None
        if exclude_frozen_parameters and hasattr(engine.module, "peft_config"):
            return whole_state(adapter_state(engine.module))
        return copy_state(engine.module, exclude_frozen_parameters, engine._store.swap_folder())
    finally:
        engine._store.sync()


def _save_pickle(engine: Engine, path: str, skip_frozen: bool) -> None:
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name}.partial")
    try:
        with open(partial, "wb") as file:
            torch.save(copy_state(engine.module, skip_frozen, folder), file)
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
        contents = Contents(engine.module, engine._store, resumable=False)
        extras = contents.buffer_extras()
        contents.call(_core.export, path, extras=extras, skip_frozen=exclude_frozen_parameters)
        return True
    with engine._store.failing_together():
        try:
            if engine.global_rank == 0:
                _save_pickle(engine, path, exclude_frozen_parameters)
        except OSError as error:
            raise StorageError(f"{path} cannot be written: {error}") from error
    return True
