"""Ordinary tensors whose memory is a nameless file, so that the kernel can give their pages up."""

import os
import tempfile
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# Smaller tensors are not worth a mapping, of which a process has only so many.
_LEAST_BYTES = 2**20
_aten = torch.ops.aten
_COPIES = {_aten.clone, _aten._to_copy, _aten.cat, _aten.stack}


def spilled_copy(tensor: Tensor, folder: str | None) -> Tensor:
    """A copy on the host. With no folder, or if it is sparse, it is in plain memory."""
    if tensor.layout is not torch.strided:
        return tensor.detach().to("cpu", copy=True)
    if folder is None or tensor.nbytes < _LEAST_BYTES:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    with tempfile.TemporaryFile(dir=folder) as file:
        # A full disk must be an error now, not a signal later.
        os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
        path = f"/proc/self/fd/{file.fileno()}"
        room = torch.from_file(path, True, tensor.numel(), dtype=tensor.dtype, device="cpu")
    return room.view(tensor.shape).copy_(tensor.detach())


class SpillCopies(TorchDispatchMode):
    """Within this context, copies of tensors move to files in `folder` as they are made."""

    def __init__(self, folder: str | None) -> None:
        super().__init__()
        self._folder = folder

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._folder and func.overloadpacket in _COPIES and result.is_cpu:
            return spilled_copy(result, self._folder) if result.is_contiguous() else result
        return result
