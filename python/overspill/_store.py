"""A C engine and its tensors, in PyTorch's terms."""

import atexit
import contextlib
import ctypes
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from . import _core
from ._config import DTYPE_CODES, Config
from ._distributed import communicator, from_all_ranks, local_gpu
from ._errors import RankError
from ._loans import Loans

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_TRIM_EVERY_BYTES = 16 * 2**20


_store_numbers = itertools.count()
_open_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


@atexit.register
def _finish_transfers() -> None:
    """Other ranks count on them, and they may need an interpreter that still runs."""
    for store in _open_stores:
        if store.config.ranks > 1:
            with contextlib.suppress(RuntimeError):
                _core.wait(store.handle)


def default_device() -> torch.device:
    return local_gpu() if torch.cuda.is_available() else torch.device("cpu")


class Store:
    latest: "Callable[[], Store | None]" = lambda: None  # to be committed, if it still lives

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config  # while it lives, its warnings are not repeated
        self.device = device
        self._on_gpu = device.type == "cuda"
        self._place = (_core.DEVICE_CUDA, device.index) if self._on_gpu else (_core.DEVICE_CPU, 0)
        self.handle = _core.open(config.handle, *self._place, communicator())
        self.loans = Loans(self.handle)
        _open_stores.add(self)
        self.calm: object = None  # held from a step until the next pass has ended
        self.forward_depth = 0
        self.backward_is_ours = False
        self.backward_factor: float | None = None  # by which `scale` multiplied the loss in hand
        self._synced_backward = -1
        self.number = next(_store_numbers)  # the same on every rank
        self.building = False  # inside zero.Init
        self.committed = False
        self.retired = False  # by its engine, so that only its tensors still need it
        self.slot_count = 0
        self._untrimmed_bytes = 0
        # Finalizers only note these: they may run in the middle of another call on the engine.
        self.abandoned: list[int] = []
        self.abandoned_blobs: list[int] = []

    def stream(self) -> int:
        """Asked for by every operator, so without the Stream object of the public call."""
        return torch._C._cuda_getCurrentRawStream(self.device.index) if self._on_gpu else 0

    def swap_folder(self) -> str | None:
        return _core.stats(self.handle)["swap_folder"]  # type: ignore[no-any-return]

    @functools.cached_property
    def updates_beside_passes(self) -> bool:
        """Whether the update and the next forward pass share the cores. Ask after a step."""
        stats = _core.stats(self.handle)
        return not self._on_gpu and any(stats[tier]["state_bytes"] for tier in ("host", "disk"))

    def may_lease(self) -> bool:
        """Quantised weights are for the passes only. Whatever else looks must see exact ones."""
        if not self.config.quantized_weights:
            return self.committed
        return self.committed and (self.forward_depth > 0 or torch._C._current_graph_task_id() >= 0)

    def sync(self) -> None:
        """Serves the other ranks' passes, before the script can wait for them in its own way."""
        _core.sync(self.handle)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Every rank enters this, and an exception on one is then an exception on all."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        causes = [None]
        if self.config.ranks > 1:
            self.sync()
            causes = from_all_ranks(failure and f"{type(failure).__name__}: {failure}")
        if failure:
            raise failure
        for number, cause in enumerate(causes):
            if cause:
                raise RankError(f"rank {number} failed: {cause}")

    def sync_after_backward(self) -> None:
        task = torch._C._current_graph_task_id()
        if self.config.ranks > 1 and not self.backward_is_ours and task != self._synced_backward:
            self._synced_backward = task
            torch.autograd.Variable._execution_engine.queue_callback(self.sync)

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
            self.loans.await_readers()
            _core.tensor_drop(self.handle, self.abandoned.pop())

    def drop_abandoned_blobs(self) -> None:
        while self.abandoned_blobs:
            _core.blob_drop(self.handle, self.abandoned_blobs.pop())

    def commit(self) -> None:
        if self.config.ranks > 1:
            gc.collect()  # all ranks must have dropped the same tensors
        if self._on_gpu:
            torch.cuda.empty_cache()  # the plan sees only memory that PyTorch has given back
        self.drop_abandoned()
        _core.commit(self.handle)
        self.committed = True
        Store.latest = weakref.ref(self)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # an engine that has failed must close too
            self.loans.await_readers()
        if _core.is_in_use(self.handle) or self.loans.may_be_in_use():
            raise RuntimeError("the engine is in use, so it cannot be closed")
        for tensor_id in [*self.loans.views]:
            self.loans.recall(tensor_id, "its Overspill engine has been closed")
        self.calm = None
        _core.close(self.handle)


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
        self.factors: set[float | None] = set()  # of the backward passes in its gradient
        self.shares_with: Callable[[], Slot | None] = lambda: None  # as `.data =` would have it
        self.opaque = dtype not in DTYPE_CODES
        self.size_bytes = shape.numel() * dtype.itemsize
        store.drop_abandoned()
        self.id = _core.tensor_add(
            store.handle,
            DTYPE_CODES.get(dtype, _core.BYTES),
            [*shape, dtype.itemsize] if self.opaque else [*shape],
        )
        store.slot_count += 1
        cause = "its model has been dropped or initialised again"
        weakref.finalize(self, store.loans.recall, self.id, cause).atexit = False
        # Until a model that is initialised claims it, it needs no room for training.
        self.assign(group=0, frozen=True)

    def __del__(self) -> None:
        if self.id is not None:
            self.store.slot_count -= 1
            self.store.abandoned.append(self.id)

    @property
    def key(self) -> tuple["_core.Engine", int]:
        """The first arguments of the C calls on this tensor."""
        assert self.id is not None
        return self.store.handle, self.id

    def assign(self, group: int, frozen: bool) -> None:
        _core.tensor_set_role(*self.key, self.name, self.unit, group, frozen)

    @functools.cached_property
    def is_resident(self) -> bool:
        """Ask only after the commit."""
        return self.size_bytes > 0 and _core.tensor_query(*self.key)[4]

    def is_lent(self) -> bool:
        return self.id in self.store.loans.views

    def resident_bytes(self) -> torch.Tensor:
        store = self.store
        return store.borrow(store.loans.renew(self.key[1], store.stream()), self.size_bytes)

    def lend(self) -> torch.Tensor:
        loans, tensor_id = self.store.loans, self.key[1]
        if tensor_id in loans.views:
            loans.renew(tensor_id, self.store.stream())
        else:
            loans.views[tensor_id] = self.resident_bytes().view(self.dtype).view(self.shape)
        return loans.views[tensor_id]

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
        self.store.loans.await_readers()
        self._access(part, first, values.resolve_conj().resolve_neg(), write=True)

    def detach_gradient_views(self) -> None:
        """A `.grad` that someone still holds keeps its values when the engine's are cleared."""
        if source := self.viewed_gradient():
            source.keep()
            self.viewed_gradient = lambda: None

    def has_gradient(self) -> bool:
        return self.trained and _core.tensor_query(*self.key)[0]
