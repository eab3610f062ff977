"""How the ranks of one node find each other."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist
from overspill import _sockets

TIMEOUT_S = 60


def test_a_caller_without_the_secret_does_not_become_a_rank():
    store = dist.HashStore()
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as opened:
        first = pool.submit(_sockets.connect_node, store, 0, 2, TIMEOUT_S)
        name = store.get("card/0").decode().split()[0]
        stranger = opened.enter_context(_sockets._call(f"{name} {'0' * 32}", 1, TIMEOUT_S))
        to_first = opened.enter_context(_sockets.connect_node(store, 1, 2, TIMEOUT_S)[0])
        to_second = opened.enter_context(first.result()[1])
        to_second.sendall(b"weights")
        assert stranger.recv(7) == b""
        assert to_first.recv(7) == b"weights"
