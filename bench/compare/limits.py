"""The least time that a step can take, from its bytes, fio's rate and plain PyTorch's passes."""

import os
from typing import NamedTuple

from .jobs import Step
from .runner import Figures


class Limits(NamedTuple):
    """In seconds."""

    overlapped: float  # as if all I/O could overlap all compute
    # The update needs the norm, and so cannot overlap the backward pass.
    in_turn: float
    with_disk_cpu: float  # as `overlapped`, with the CPU time that a virtual disk takes


class Plane(NamedTuple):
    """Bytes a parameter, and how often they move from the norm to the end of the next forward pass,
    and in the rest of a step."""

    width: float
    update_moves: float
    other_moves: float


def planes_by_worth(job: Step) -> list[Plane]:
    """In the order in which they should be cached."""
    other_passes = 2 * job.accumulate - 1
    if job.lora:
        return [Plane(2, 1, other_passes)]
    weights = Plane(2, 2, other_passes)
    if job.state == "int8":
        state = [Plane(1, 2, 0), Plane(2.25, 2, 0)]
    else:
        # Moments that lag are written at every other step, and 2 bytes are then read again.
        state = [Plane(2, 2, 0), Plane(8, 2 if job.accumulate > 1 else 1 + (1 + 2 / 8) / 2, 0)]
    if job.accumulate > 1:
        return [weights, Plane(4, 1, other_passes), *state]
    return [weights, *state, Plane(2, 1, 1)]


def least_traffic(job: Step, parameters: float, cache_bytes: float) -> tuple[float, float]:
    """Disk bytes in the two parts of a step, if all of host_memory is a cache."""
    update = other = 0.0
    for plane in planes_by_worth(job):
        on_disk = max(0, plane.width * parameters - cache_bytes)
        cache_bytes = max(0, cache_bytes - plane.width * parameters)
        update += plane.update_moves * on_disk
        other += plane.other_moves * on_disk
    return update, other


def limits_of(job: Step, own: Figures, update_seconds: float) -> Limits:
    """Every core counts as busy."""
    cores = len(os.sched_getaffinity(0))
    io, stolen = [0.0, 0.0], 0.0
    if job.offload == "nvme":
        traffic = least_traffic(job, own["parameters"], own["host_bytes"])
        io = [part / own["disk_rate"] for part in traffic]
        stolen = sum(traffic) * own["stolen_per_byte"] / cores
    both = own["passes_cpu_seconds"] / cores
    forward = both * (1 - own["passes_backward_seconds"] / own["passes_seconds"])
    compute = [update_seconds + forward, job.accumulate * both - forward]
    return Limits(
        max(sum(io), sum(compute)), sum(map(max, io, compute)), max(sum(io), sum(compute) + stolen)
    )
