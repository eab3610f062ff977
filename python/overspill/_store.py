"""A C engine and its tensors, in PyTorch's terms."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from . import _core
from ._config import DTYPE_CODES, Config
from ._errors import UnsupportedError

# The variables in which torchrun, mpirun and srun give the number of ranks.
_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_TRIM_EVERY_BYTES = 16 * 2**20


def _refuse_many_ranks() -> None:
    counts = [os.environ.get(name, "1") for name in _RANK_COUNTS]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        counts = [str(torch.distributed.get_world_size())]
    for count in counts:
        if count.isdigit() and int(count) > 1:
            raise UnsupportedError(
                f"this job has {count} ranks, but Overspill trains in one process only: "
                "each rank would train a model of its own"
            )


class Store:
    def __init__(self, config: Config) -> None:
        _refuse_many_ranks()
        self.config = config  # while it lives, its warnings are not repeated
        self.device = torch.device("cpu")
        self._place = (_core.DEVICE_CPU, 0)
        self.handle = _core.open(config.handle, *self._place)
        self.committed = False
        self._untrimmed_bytes = 0
        # Finalizers only note these: they may run in the middle of another call on the engine.
        self.abandoned: list[int] = []

    def stream(self) -> int:
        return 0

    def borrow(self, address: int, size_bytes: int) -> torch.Tensor:
        """Leased memory as a tensor of bytes, which must not outlive the lease."""
        if size_bytes == 0:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        return from_dlpack(_core.borrow(address, size_bytes, *self._place))

    def note_paged_out(self, size_bytes: int) -> None:
        """glibc neither reuses nor returns the holes that aligned tensors leave in its heap, and
        they would add up to the whole model."""
        self._untrimmed_bytes += size_bytes
        if _malloc_trim and self._untrimmed_bytes >= _TRIM_EVERY_BYTES:
            self._untrimmed_bytes = 0
            _malloc_trim(0)

    def drop_abandoned(self) -> None:
        while self.abandoned:
            _core.tensor_drop(self.handle, self.abandoned.pop())

    def commit(self) -> None:
        self.drop_abandoned()
        _core.commit(self.handle)
        self.committed = True


class Slot:
    """One tensor of a store. It is dropped with the last PyTorch tensor that refers to it."""

    id: int | None = None
    name = "a parameter"
    unit = 0
    trained = False  # by the engine's optimizer
    built_as: torch.dtype | None = None  # the dtype before zero.Init cast it

    def __init__(self, store: Store, shape: torch.Size, dtype: torch.dtype) -> None:
        self.store, self.shape, self.dtype = store, shape, dtype
        self.viewed_gradient: Callable[[], Any] = lambda: None  # a weak reference to a Source
        self.opaque = dtype not in DTYPE_CODES
        self.size_bytes = shape.numel() * dtype.itemsize
        store.drop_abandoned()
        self.id = _core.tensor_add(
            store.handle,
            DTYPE_CODES.get(dtype, _core.BYTES),
            [*shape, dtype.itemsize] if self.opaque else [*shape],
        )
        # Until a model that is initialised claims it, it needs no room for training.
        self.assign(group=0, frozen=True)

    def __del__(self) -> None:
        if self.id is not None:
            self.store.abandoned.append(self.id)

    @property
    def key(self) -> tuple["_core.Engine", int]:
        """The first arguments of the C calls on this tensor."""
        assert self.id is not None
        return self.store.handle, self.id

    def assign(self, group: int, frozen: bool) -> None:
        _core.tensor_set_role(*self.key, self.name, self.unit, group, frozen)

    def dtype_of(self, part: int) -> torch.dtype:
        return self.dtype if part == _core.WEIGHTS else torch.float32

    def _access(self, part: int, first: int, values: torch.Tensor, write: bool) -> None:
        width = self.dtype.itemsize if self.opaque else 1
        count = values.numel() * width
        _core.access(*self.key, part, first * width, count, values.data_ptr(), write)

    def read(self, part: int, first: int = 0, count: int | None = None) -> torch.Tensor:
        """A flat copy in host memory."""
        count = self.shape.numel() if count is None else count
        values = torch.empty(count, dtype=self.dtype_of(part), device="cpu")
        self._access(part, first, values, write=False)
        return values

    def write(self, part: int, values: torch.Tensor, first: int = 0) -> None:
        values = values.detach().to("cpu", self.dtype_of(part)).contiguous()
        self._access(part, first, values.resolve_conj().resolve_neg(), write=True)

    def detach_gradient_views(self) -> None:
        """A `.grad` that someone still holds keeps its values when the engine's are cleared."""
        if source := self.viewed_gradient():
            source.keep()
            self.viewed_gradient = lambda: None

    def has_gradient(self) -> bool:
        return self.trained and _core.tensor_query(*self.key)[0]
