"""Connects the ranks of one node directly, which is several times faster than gloo."""

import secrets
import socket
import struct
from datetime import timedelta

import torch.distributed as dist

_HELLO = struct.Struct("32si")  # the listener's secret, and the caller's rank


def _call(card: str, rank: int, timeout_s: float) -> socket.socket | None:
    name, secret = card.split()
    caller = socket.socket(socket.AF_UNIX)
    caller.settimeout(timeout_s)
    if caller.connect_ex(f"\0{name}") != 0:
        caller.close()
        return None
    caller.sendall(_HELLO.pack(secret.encode(), rank))
    return caller


def connect_node(
    store: dist.Store, rank: int, size: int, timeout_s: float
) -> list[socket.socket | None] | None:
    """A socket to each rank but this one. None, on all ranks, unless all are on one node."""

    def posted(key: str) -> str:
        store.wait([key], timedelta(seconds=timeout_s))
        return store.get(key).decode()

    name, secret = f"overspill-{secrets.token_hex(16)}", secrets.token_hex(16)
    peers: list[socket.socket | None] = [None] * size
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(timeout_s)
        # An abstract address is known only within the node, and leaves no file behind.
        listener.bind(f"\0{name}")
        listener.listen(size)
        store.set(f"card/{rank}", f"{name} {secret}")
        for other in range(rank):
            peers[other] = _call(posted(f"card/{other}"), rank, timeout_s)
            if peers[other] is None:
                break
        store.set(f"reached/{rank}", str(all(peers[:rank])))
        # The listener must outlast every call, so no verdict is skipped.
        if "False" in [posted(f"reached/{other}") for other in range(size)]:
            for peer in filter(None, peers):
                peer.close()
            return None
        while None in peers[rank + 1 :]:
            called = listener.accept()[0]
            called.settimeout(timeout_s)
            said, other = _HELLO.unpack(called.recv(_HELLO.size).ljust(_HELLO.size))
            # Any user of the machine can call such an address.
            if secrets.compare_digest(said, secret.encode()):
                peers[other] = called
            else:
                called.close()
    return peers
