"""Finds this process's place in a job started by torchrun, mpirun or srun."""

import argparse
import functools
import os
import socket
import subprocess
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import _core
from ._errors import InputError, UnsupportedError
from ._gloo import World

_LOOPBACK = "127.0.0.1"


class _Launcher(NamedTuple):
    """The variables that it sets."""

    size: str
    rank: str
    local_rank: str


_TORCHRUN = _Launcher("WORLD_SIZE", "RANK", "LOCAL_RANK")
_MPIRUN = _Launcher("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
# Not SLURM_NTASKS, which a batch script's own process has too.
_SRUN = _Launcher("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")

_uses_mpi = False


def _launcher() -> _Launcher | None:
    """The innermost: srun may start torchrun or mpirun."""
    return next((each for each in (_TORCHRUN, _MPIRUN, _SRUN) if each.size in os.environ), None)


def _number(variable: str, default: str | None = None) -> int:
    text = os.environ.get(variable, default)
    if text is None or not text.strip().isdecimal():
        raise InputError(f"the environment variable {variable} is {text!r}, not a whole number")
    return int(text)


def world_size() -> int:
    launcher = _launcher()
    return (
        dist.get_world_size()
        if dist.is_initialized()
        else _number(launcher.size)
        if launcher
        else 1
    )


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def local_rank() -> int:
    launcher = _launcher()
    return _number(launcher.local_rank, "0") if launcher else 0


def local_gpu() -> torch.device:
    """A launcher may show each rank all of the node's GPUs, or only its own."""
    shared_out = world_size() > 1
    index = local_rank() % torch.cuda.device_count() if shared_out else torch.cuda.current_device()
    return torch.device("cuda", index)


@functools.cache
def _mpi_world() -> "_core.Communicator":
    return _core.mpi_communicator()


def _meet_through_mpi(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Rank 0 takes a free port, and MPI tells the others where it is."""
    store, address = None, ""
    if rank == 0:
        one_node = _number("OMPI_COMM_WORLD_LOCAL_SIZE", "0") == size
        host = os.environ.get("MASTER_ADDR", _LOOPBACK if one_node else socket.gethostname())
        store = dist.TCPStore(host, 0, size, True, timeout, wait_for_workers=False)
        address = f"{host} {store.port}"
    host, port = _core.broadcast(_mpi_world(), address.ljust(512).encode()).decode().split()
    return store or dist.TCPStore(host, int(port), size, False, timeout)


def _meet_through_slurm() -> None:
    if "MASTER_ADDR" not in os.environ and _number("SLURM_STEP_NUM_NODES", "1") > 1:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    # Jobs and steps that share a node must not share a port.
    job, step = _number("SLURM_JOB_ID", "0"), _number("SLURM_STEP_ID", "0")
    os.environ.setdefault("MASTER_PORT", str(15000 + (job * 31 + step) % 14000))


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: timedelta = timedelta(minutes=30),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch.distributed, unless it is running, and sets RANK, LOCAL_RANK and WORLD_SIZE.

    The arguments are DeepSpeed's. Under mpirun the engine talks through MPI, unless `dist_backend`
    is "gloo" or "nccl".
    """
    global _uses_mpi
    if dist.is_initialized() or dist_init_required is False:
        return
    launcher = _launcher()
    if world_size < 0:
        world_size = _number(launcher.size) if launcher else 1
    if rank < 0:
        rank = _number(launcher.rank) if launcher and world_size > 1 else 0
    if rank >= world_size:
        raise InputError(f"this process is rank {rank} of {world_size}, but ranks count from 0")
    if dist_backend == "mpi" and launcher is not _MPIRUN:
        raise UnsupportedError('dist_backend="mpi" needs a job started by Open MPI\'s mpirun')
    if distributed_port:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))

    meeting: dict[str, Any] = {"init_method": init_method}
    if init_method is None and world_size == 1:
        meeting = {"store": dist.HashStore()}
    elif init_method is None and launcher is _MPIRUN:
        meeting = {"store": _meet_through_mpi(rank, world_size, timeout)}
    elif launcher is _SRUN:
        _meet_through_slurm()
    os.environ.setdefault("MASTER_ADDR", _LOOPBACK)
    os.environ.setdefault("MASTER_PORT", "29500")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(local_rank()))

    _uses_mpi = launcher is _MPIRUN and dist_backend in (None, "mpi")
    if dist_backend in (None, "mpi"):
        dist_backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(local_gpu())
    dist.init_process_group(
        dist_backend, timeout=timeout, world_size=world_size, rank=rank, **meeting
    )


def from_all_ranks(own: object) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


def communicator() -> "_core.Communicator | World | None":
    """What a new engine talks to the other ranks through."""
    if world_size() == 1:
        return None
    init_distributed()
    return _mpi_world() if _uses_mpi else World()


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds --deepspeed and --deepspeed_config, which `initialize(args=...)` reads."""
    group = parser.add_argument_group("Overspill")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", help="the path of the JSON config")
    return parser
