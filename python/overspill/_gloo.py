"""The engine's collectives over gloo, in groups of its own, for ranks on several nodes."""

import itertools
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._sockets import connect_node

# gloo's all-gather copies through a buffer, but needs fewer messages than sends to every peer.
_DIRECT_BYTES = 2**16

_group_numbers = itertools.count()


def _rows(memory: memoryview, count: int) -> list[torch.Tensor]:
    # gloo's own threads write to them, outside the caller's inference mode.
    with torch.inference_mode(False):
        return list(torch.frombuffer(memory, dtype=torch.uint8).view(count, -1))


class World:
    """The ranks of torch.distributed, whatever its back end. It can only be split."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def split(self, colors: memoryview, timeout_s: float) -> "Group | list[socket.socket | None]":
        by_rank = colors.cast("i").tolist()
        color = by_rank[self.rank]
        name = f"overspill/{next(_group_numbers)}/{color}"
        store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
        place = store, by_rank[: self.rank].count(color), by_rank.count(color), timeout_s
        return connect_node(*place) or Group(*place)


class Group:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float) -> None:
        self.rank, self.size = rank, size
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout_s))

    def _exchange(self, outgoing: list[torch.Tensor], incoming: list[torch.Tensor]) -> None:
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        works = [self._gloo.recv([incoming[peer]], peer, 0) for peer in peers]
        works += [self._gloo.send([outgoing[peer]], peer, 0) for peer in peers]
        for work in works:
            work.wait()

    def all_gather(self, memory: memoryview) -> None:
        rows = _rows(memory, self.size)
        if len(rows[0]) < _DIRECT_BYTES and self.size > 4:
            self._gloo.allgather([rows], [rows[self.rank]]).wait()
        else:
            self._exchange([rows[self.rank]] * self.size, rows)

    def all_to_all(self, send: memoryview, receive: memoryview) -> None:
        outgoing, incoming = _rows(send, self.size), _rows(receive, self.size)
        self._exchange(outgoing, incoming)
        mine = slice(self.rank * len(incoming[0]), (self.rank + 1) * len(incoming[0]))
        receive[mine] = send[mine]

    def broadcast(self, memory: memoryview, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._gloo.broadcast(_rows(memory, 1), options).wait()
