"""Paged parameters that are whole in memory for a while."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _core
from ._errors import InputError
from ._lazy import Recipe, Source
from ._paged import PagedTensor, is_whole, plain

_paged_data: Any = vars(PagedTensor)["data"]


class GatheredTensor(PagedTensor):
    """Gives out real memory, on which its operators then run too. Autograd sees no change."""

    is_twin = False  # of a gathered parameter, and not one itself

    def _memory(self) -> Tensor:
        if self._source.kept is None:
            with torch.inference_mode(False):
                self._source.keep()
        assert self._source.kept is not None
        return self._source.kept.view(self.shape)

    def _sibling(self, recipe: Recipe) -> Tensor:
        view = super()._sibling(recipe)
        view.__class__ = PagedTensor
        return view

    @property
    def data(self) -> Tensor:
        return self._memory()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype) == (self.shape, self.dtype):
            self._memory().copy_(plain(values).detach())
            return
        _scatter(self, modifier_rank=None)
        _paged_data.__set__(self, values)

    def detach(self) -> Tensor:
        memory, slot = self._memory(), self._source.slot
        if not slot.store.building:
            return memory
        # nn.Parameter(self), as in weight_norm, insists on this type. zero.Init pages the result.
        source = Source(slot)
        source.kept = memory.view(-1)
        twin = GatheredTensor(source, self._recipe)
        twin.is_twin = True
        return twin

    def data_ptr(self) -> int:  # type: ignore[override]
        return self._memory().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:  # type: ignore[override]
        return self._memory().untyped_storage()


def _as_bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)


def _scatter(parameter: GatheredTensor, modifier_rank: int | None) -> None:
    """Pages the parameter again, with the modifier's edits, or else with rank 0's."""
    source, slot = parameter._source, parameter._source.slot
    values = source.kept
    parameter.__class__ = PagedTensor  # type: ignore[assignment]
    source.stop_keeping()
    if values is None or values.numel() == 0:
        return
    shared = slot.store.config.ranks > 1
    if modifier_rank is None:
        unchanged = torch.equal(_as_bytes(values.cpu()), _as_bytes(slot.read(_core.WEIGHTS)))
        verdict = torch.tensor(unchanged, dtype=torch.uint8, device=values.device)
        if shared:
            dist.broadcast(verdict, 0)
        if verdict:
            return
    elif modifier_rank != 0:
        dist.broadcast(_as_bytes(values), modifier_rank)
    slot.write(_core.WEIGHTS, values)
    torch.autograd.graph.increment_version(parameter)
    torch.clear_autocast_cache()


class GatheredParameters:
    """Within this context the parameters are whole, with memory of their own.

    All ranks enter it. `modifier_rank` alone may then edit them, and all have its values
    afterwards. Without one, rank 0's edits are kept. `fwd_module` is needless.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: object = None,
        enabled: bool = True,
    ) -> None:
        if not enabled or params is None:
            params = []
        self._candidates = [params] if isinstance(params, Tensor) else list(params)
        self._modifier_rank = modifier_rank
        self._gathered: list[Any] = []

    def __enter__(self) -> None:
        # Those that an outer context has gathered are left to it.
        paged: list[Any] = [p for p in self._candidates if type(p) is PagedTensor and is_whole(p)]
        for parameter in paged:
            ranks = parameter._source.slot.store.config.ranks
            if (self._modifier_rank or 0) not in range(ranks):
                raise InputError(f"modifier_rank is {self._modifier_rank}, of {ranks} ranks")
        # Ranks may list them in different orders, as from a set.
        paged.sort(key=lambda p: (p._source.slot.store.number, p._source.slot.id))
        try:
            for parameter in dict.fromkeys(paged):
                parameter.__class__ = GatheredTensor
                self._gathered.append(parameter)
                # A lone rank can wait to see whether the memory is asked for. One of many cannot,
                # since the others may by then be in a barrier.
                if parameter._source.slot.store.config.ranks > 1:
                    parameter._memory()
        except BaseException:
            while self._gathered:
                parameter = self._gathered.pop()
                parameter.__class__, parameter._source.kept = PagedTensor, None
            raise

    def __exit__(self, *exception: object) -> None:
        gathered, self._gathered = self._gathered, []
        for store in dict.fromkeys(p._source.slot.store for p in gathered):
            store.sync()
        for parameter in gathered:
            if isinstance(parameter, GatheredTensor):
                _scatter(parameter, self._modifier_rank)
