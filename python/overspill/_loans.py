"""Weights that never move, lent to linear layers as plain tensors.

A layer then enters Python once a step, and not four times. Only its graph holds the tensor, so no
edit can get round the engine.
"""

import torch
from torch import Tensor

from . import _core


def forbid_access(tensor: Tensor, message: str) -> None:
    """Whatever asks for the memory behind the tensor, or behind a view of it, gets this error."""
    storage = torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    torch._C._set_storage_data_ptr_access_error_msg(storage, message)


class Loans:
    def __init__(self, handle: "_core.Engine") -> None:
        self._handle = handle
        self.views: dict[int, Tensor] = {}  # by the engine's id
        self._streams: set[int] = set()

    def renew(self, tensor_id: int, stream: int) -> int:
        """Waits for the tensor's update, and returns its address."""
        self._streams.add(stream)
        address: int = _core.with_leases(self._handle, [tensor_id], stream, list.pop)
        return address

    def await_readers(self) -> None:
        """Comes before any change of weights, which must not overtake a GPU's queued kernels."""
        for stream in self._streams:
            _core.with_leases(self._handle, [], stream, len)
        self._streams.clear()

    def recall(self, tensor_id: int, cause: str) -> None:
        """A graph that still holds the tensor then fails, with the cause."""
        if (view := self.views.pop(tensor_id, None)) is not None:
            forbid_access(view, f"this graph needs a linear layer's weights, but {cause}")
