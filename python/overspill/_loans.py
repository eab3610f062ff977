"""Weights that never move, lent to linear layers as plain tensors.

A layer then enters Python once a step, and not four times. Only its graph holds the tensor, so no
edit can get round the engine.
"""

import sys
import threading
import traceback
from types import FrameType

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from . import _core

_LINEAR_LAYERS, _BACKWARD_PASSES = vars(torch.nn.modules.linear), vars(torch.autograd.graph)
_CAN_REDIRECT = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # PyTorch 2.11 cannot


def _storage_of(tensor: Tensor) -> int:
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined, no-any-return]


def forbid_access(tensor: Tensor, message: str) -> None:
    """Whatever asks for the memory behind the tensor, or behind a view of it, gets this error."""
    torch._C._set_storage_data_ptr_access_error_msg(_storage_of(tensor), message)


def may_borrow(caller: FrameType | None) -> bool:
    """Autograd's own threads have no caller. Hooks would hide a stale graph from its check."""
    if not (_CAN_REDIRECT and caller and caller.f_globals is _LINEAR_LAYERS):
        return False
    return not torch._C._autograd._top_saved_tensors_default_hooks(True)


def _another_thread_is_in_a_pass() -> bool:
    return any(
        frame.f_globals is _LINEAR_LAYERS or frame.f_globals is _BACKWARD_PASSES
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(top)
    )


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

    def await_readers(self, forget: bool = False) -> None:
        """Comes before any change of weights, which must not overtake a GPU's queued kernels."""
        for stream in [*self._streams]:
            _core.with_leases(self._handle, [], stream, len)
        if forget:
            self._streams.clear()

    def redirect(self, tensor_id: int, memory: Tensor) -> None:
        """Graphs read `memory` from now on, and keep it alive."""
        alias = from_dlpack(memory).untyped_storage()
        self.views[tensor_id].untyped_storage()._swap_data_ptr_(alias)  # type: ignore[attr-defined]

    def may_be_in_use(self) -> bool:
        """Operators take no lease on these, so the engine cannot tell."""
        counts = (torch._C._storage_Use_Count(_storage_of(view)) for view in self.views.values())
        return any(count > 1 for count in counts) and _another_thread_is_in_a_pass()

    def recall(self, tensor_id: int, cause: str) -> None:
        """A graph that still holds the tensor then fails, with the cause."""
        if (view := self.views.pop(tensor_id, None)) is not None:
            forbid_access(view, f"this graph needs a linear layer's weights, but {cause}")
