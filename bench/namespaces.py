"""A cluster on one machine: network namespaces on a bridge, each with a host name. Needs root."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

Command = Sequence[str | Path]


def _ip(words: str) -> str:
    return subprocess.check_output(["ip", *words.split()], text=True)


class Cluster:
    def __init__(self, folder: Path, nodes: int) -> None:
        self.folder = folder
        self.hosts = [f"node{number}" for number in range(nodes)]
        self.prefix = f"overspill-{os.getpid()}-"
        names = "".join(f"10.0.0.{i} {host}\n" for i, host in enumerate(self.hosts, 1))
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + names)
        # `enter HOST COMMAND...`. The mount is private, as all are under `ip netns exec`.
        self.enter = self.script(
            "enter",
            f'exec ip netns exec "{self.prefix}$1" unshare --uts sh -c \\\n'
            f"""  'hostname "$0" && mount --bind {folder}/hosts /etc/hosts && exec "$@"' "$@" """,
        )

    def script(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    def torchrun(self, ranks_per_node: int, job: Command) -> list[Command]:
        """One command for each node."""
        shape = f"--nnodes={len(self.hosts)} --nproc-per-node={ranks_per_node} --master-addr=node0"
        launcher = [sys.executable, "-m", "torch.distributed.run", *shape.split()]
        return [
            [self.enter, host, *launcher, f"--node-rank={number}", *job]
            for number, host in enumerate(self.hosts)
        ]


def _remove(namespace: str) -> None:
    for process in _ip(f"netns pids {namespace}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)
    _ip(f"netns delete {namespace}")


@contextlib.contextmanager
def cluster_of(nodes: int) -> Iterator[Cluster]:
    """Nothing in it can reach the machine's own network. Its processes end with it."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        cluster = Cluster(Path(folder), nodes)
        for name in ("switch", *cluster.hosts):
            _ip(f"netns add {cluster.prefix}{name}")
            stack.callback(_remove, cluster.prefix + name)
        switch = cluster.prefix + "switch"
        _ip(f"-n {switch} link add bridge0 up type bridge")
        for number, host in enumerate(cluster.hosts, 1):
            node = cluster.prefix + host
            _ip(f"-n {switch} link add {host} up master bridge0 type veth peer eth0 netns {node}")
            _ip(f"-n {node} address add 10.0.0.{number}/24 dev eth0")
            _ip(f"-n {node} link set eth0 up")
            _ip(f"-n {node} link set lo up")
        yield cluster


def run_together(commands: Sequence[Command], limit_s: float, **variables: str) -> None:
    """All must succeed."""
    quiet = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    environment = os.environ | quiet | variables
    processes = [subprocess.Popen(c, env=environment, stdin=subprocess.DEVNULL) for c in commands]
    deadline = time.monotonic() + limit_s
    try:
        for process in processes:
            if process.wait(deadline - time.monotonic()) != 0:
                raise subprocess.CalledProcessError(process.returncode, process.args)
    finally:
        for process in processes:
            process.terminate()  # a launcher that is killed leaves its ranks behind
            process.wait()
