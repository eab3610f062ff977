"""The table's rows: what each compares, and its target."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .jobs import Step, Update, llama
from .limits import Limits, limits_of
from .runner import Figures, Runner

FULL_PARAMETERS = 1.26e9


@dataclass
class Line:
    """One comparison. Its ratio is the peer's time over Overspill's."""

    case: str
    target: float
    own: Figures
    peer: Figures
    peer_name: str = "DeepSpeed"
    limit_seconds: float = 0
    in_turn_seconds: float = 0
    with_disk_cpu_seconds: float = 0
    # The rest of the target, in words, and whether each part holds.
    conditions: dict[str, bool] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return self.peer["seconds"] / self.own["seconds"]

    def share_of(self, rate: str) -> float:
        """Of one of fio's rates; 0 where the disk was not used."""
        return self.own.get("disk_bytes", 0) / self.own["seconds"] / self.own.get(rate, math.inf)

    @property
    def met(self) -> bool:
        return self.ratio >= self.target and all(self.conditions.values())


def scaled(runner: Runner, parameters: float) -> float:
    return parameters * runner.parameters / FULL_PARAMETERS


def limits(runner: Runner, job: Step, own: Figures) -> Limits:
    kernel = runner.kernel(job.state)
    update_seconds = kernel["seconds"] * own["parameters"] / kernel["parameters"]
    return limits_of(job, own, 0 if job.lora else update_seconds)


def time_deepspeed(runner: Runner, job: Step) -> Figures:
    return runner.time(job._replace(engine="deepspeed", state="exact"))


def against_deepspeed(
    runner: Runner, case: str, target: float, job: Step, ram_share: float = 1
) -> Line:
    peer = time_deepspeed(runner, job)
    ram_bytes = ram_share * peer["ram_bytes"]
    if job.offload == "nvme":
        own = runner.time_within(job, ram_bytes)
    else:
        own = runner.time(job._replace(then_passes=True))
    line = Line(case, target, own, peer, "DeepSpeed", *limits(runner, job, own))
    line.conditions["RAM"] = own["ram_bytes"] <= ram_bytes
    return line


def on_nvme(
    case: str, target: float, ram_share: float = 1, **changes: Any
) -> Callable[[Runner], list[Line]]:
    def row(runner: Runner) -> list[Line]:
        job = llama(runner.parameters)._replace(**changes)
        return [against_deepspeed(runner, case, target, job, ram_share)]

    return row


def exact(runner: Runner) -> list[Line]:
    [line] = on_nvme("exact state, no more RAM", 3)(runner)
    line.conditions["also 90% of fio"] = line.share_of("best_disk_rate") >= 0.9
    return [line]


def on_cpu(runner: Runner) -> list[Line]:
    job = llama(scaled(runner, 5.4e8))._replace(offload="cpu")
    return [against_deepspeed(runner, "offload to cpu, less RAM", 2.5, job)]


def adam_path(runner: Runner) -> list[Line]:
    job = Update("deepspeed", 4, runner.kernel_parameters // 4, casts=True)
    own, peer = runner.time_in_turn(lambda: runner.time_kernel("exact"), runner.launcher(job))
    case = "Adam from bf16 gradients to bf16 weights"
    return [Line(case, 2, own, peer, limit_seconds=own["limit_seconds"])]


def stand_alone(runner: Runner) -> list[Line]:
    large, small = (8, int(scaled(runner, 2.5e7))), (max(1, int(scaled(runner, 4000))), 2048)
    lines = []
    for kind, shape in {"large": large, "many small": small}.items():
        engines = ("overspill", "deepspeed", "torch")
        own, *peers = runner.time_in_turn(*(runner.launcher(Update(e, *shape)) for e in engines))
        times = dict(zip(("DeepSpeed", "PyTorch"), peers, strict=True))
        best = min(times, key=lambda name: times[name]["seconds"])
        lines.append(Line(f"fp32 optimizer, {kind} tensors", 1, own, times[best], best))
    return lines


def start_up(runner: Runner) -> list[Line]:
    job = llama(runner.parameters)
    peer = time_deepspeed(runner, job)
    own = runner.time_within(job, peer["ram_bytes"])
    own, peer = ({"seconds": figures["startup_seconds"]} for figures in (own, peer))
    return [Line("start-up to the end of the second update", 2, own, peer)]


def against_limit(runner: Runner, case: str, job: Step) -> Line:
    own = runner.time_beside_fio(job._replace(then_passes=True)) | {"host_bytes": job.host_bytes}
    least = limits(runner, job, own)
    case = f"{case} ({job.tokens} tokens)"
    return Line(case, 1 / 1.1, own, {"seconds": least.overlapped}, "limit", *least)


def overlap(runner: Runner) -> list[Line]:
    job = llama(runner.parameters)
    short = runner.time_within(job, time_deepspeed(runner, job)["ram_bytes"])
    io_seconds = short["disk_bytes"] / short["best_disk_rate"]
    passes = runner.time(job._replace(engine="passes", wanted_seconds=round(io_seconds, 2)))
    job = job._replace(tokens=int(passes["tokens"]), host_bytes=int(short["host_bytes"]))
    even = against_limit(runner, "compute as long as I/O", job)

    job = job._replace(tokens=3 * job.tokens, steps=2)
    return [even, against_limit(runner, "three times that compute", job)]


def all_fits(runner: Runner) -> list[Line]:
    job = llama(1e7)._replace(offload="none", steps=50)
    own, peer = runner.time_in_turn(*map(runner.launcher, (job, job._replace(engine="torch"))))
    return [Line("1e7 parameters that all fit, fp32", 1 / 1.1, own, peer, "PyTorch")]


def scaling(runner: Runner) -> list[Line]:
    def launcher(parameters: float, depth: int = 1) -> Callable[[], Figures]:
        job = llama(scaled(runner, parameters), depth)
        return runner.launcher(job._replace(host_bytes=int(scaled(runner, 3 * parameters))))

    base, small, deep = runner.time_in_turn(
        launcher(1e9), launcher(1e8), launcher(1e9, 10), rounds=3
    )
    lines = []
    for case, own in {"a tenth of the parameters": small, "ten times the tensors": deep}.items():
        pro_rata = {"seconds": base["seconds"] * own["parameters"] / base["parameters"]}
        line = Line(case, 1 / 1.15, own, pro_rata, "pro rata")
        line.conditions["at most 1.15x"] = line.ratio <= 1.15
        lines.append(line)
    return lines


ROWS: dict[str, Callable[[Runner], list[Line]]] = {
    "exact": exact,
    "quarter": on_nvme("exact state, a quarter of the RAM", 2, ram_share=1 / 4),
    "compact": on_nvme("compact state, no more RAM", 6, state="int8"),
    "accumulate": on_nvme("eight micro-batches, no more RAM", 2, accumulate=8, steps=1),
    "lora": on_nvme("LoRA on a base on NVMe, no more RAM", 1.5, lora=True),
    "cpu": on_cpu,
    "adam": adam_path,
    "optimizer": stand_alone,
    "startup": start_up,
    "overlap": overlap,
    "small": all_fits,
    "scaling": scaling,
}
