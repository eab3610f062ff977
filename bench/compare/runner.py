"""Takes each measurement once, in a process of its own, and keeps the figures in a file."""

import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from against_fio import SWEEP, Setting, fio_like

from .jobs import Step, Update, llama
from .stolen_time import stolen_per_byte

Figures = dict[str, float]

ENVIRONMENT = {
    # Huge pages for every engine, as Overspill's own buffers have.
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(Path(__file__).parents[1]),
}
FOR_DEEPSPEED = {
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "RANK": "0",
    "LOCAL_RANK": "0",
    "MASTER_ADDR": "127.0.0.1",  # required, though the one rank meets itself through a file
    "MASTER_PORT": "29611",
    "WORLD_SIZE": "1",
}
LEAST_HOST_BYTES = 16 << 20


class MeasurementError(Exception):
    pass


def run(command: list[str | Path], **environment: str) -> str:
    done = subprocess.run(
        command, env=os.environ | ENVIRONMENT | environment, capture_output=True, text=True
    )
    if done.returncode != 0:
        raise MeasurementError(f"status {done.returncode}: {done.stderr[-3000:]}")
    return done.stdout


class Runner:
    def __init__(self, parameters: float, folder: Path, deepspeed: Path, file: Path) -> None:
        self.parameters, self.folder, self.deepspeed = parameters, folder, deepspeed
        self.file = file
        self.kernel_parameters = int(parameters / 6)
        self.results: dict[str, Any] = {"peers": {}, "rows": {}}
        self._own: dict[str, Figures] = {}
        self._deepspeed_ready = False
        self._fio_settings: dict[float, list[Setting]] = {}  # the best, by share of reads

    def save(self) -> None:
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps(self.results, indent=1))
        draft.replace(self.file)

    def _once(self, name: str, is_own: bool, take: Callable[[], Figures]) -> Figures:
        """Only the peers' figures outlast this process."""
        known: dict[str, Figures] = self._own if is_own else self.results["peers"]
        if name not in known:
            print(f"  {name}", file=sys.stderr)
            known[name] = take()
            self.save()
        return known[name]

    def _prepare_deepspeed(self) -> None:
        """Installs it, and has it compile its operators, which no figure should include."""
        if self._deepspeed_ready:
            return
        self._deepspeed_ready = True
        python = self.deepspeed / "bin/python"
        if not (self.deepspeed / "bin/deepspeed").exists():
            print(f"  installing DeepSpeed in {self.deepspeed}", file=sys.stderr)
            own = run([sys.executable, "-m", "pip", "list", "--format=freeze"]).split()
            same = [p for p in own if p.split("==")[0] in ("torch", "transformers", "peft")]
            run([sys.executable, "-m", "venv", self.deepspeed])
            run([python, "-m", "pip", "install", "deepspeed", "ninja", *same], **FOR_DEEPSPEED)
        print("  DeepSpeed compiles its operators, if it has not yet", file=sys.stderr)
        self._launch(llama(1e7)._replace(engine="deepspeed", steps=1))

    def _launch(self, job: Step | Update) -> Figures:
        # With nothing on its PATH, Overspill can compile nothing.
        python, environment = Path(sys.executable), {"PATH": ""}
        if job.engine == "deepspeed":
            self._prepare_deepspeed()
            python = self.deepspeed / "bin/python"
            environment = FOR_DEEPSPEED | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
        module = "compare.time_steps" if isinstance(job, Step) else "compare.time_updates"
        with tempfile.TemporaryDirectory(prefix="bench-", dir=self.folder) as scratch:
            output = Path(scratch, "figures.json")
            run([python, "-m", module, json.dumps(job), output], **environment)
            figures: Figures = json.loads(output.read_text())
        return figures

    def time(self, job: Step | Update) -> Figures:
        return self._once(repr(job), job.engine == "overspill", lambda: self._launch(job))

    def time_beside_fio(self, job: Step) -> Figures:
        """A disk's speed drifts, so its rate is taken straight after the run."""
        figures = self.time(job)
        if figures["disk_bytes"] and "disk_rate" not in figures:
            figures |= self._disk_rates(figures, job.steps * figures["seconds"])
        return {"best_disk_rate": math.inf, "disk_rate": math.inf, "stolen_per_byte": 0} | figures

    def time_within(self, job: Step, ram_bytes: float) -> Figures:
        """Overspill with the host_memory that keeps its whole process under `ram_bytes`."""
        probe = Step("overspill", job.width, 3, host_bytes=LEAST_HOST_BYTES, steps=1)
        figures = self.time(probe._replace(tokens=job.tokens, lora=job.lora))
        for margin in (0.02, 0.01):
            overhead = figures["ram_bytes"] - figures["host_peak_bytes"]
            host_bytes = max(LEAST_HOST_BYTES, int(ram_bytes * (1 - margin) - overhead))
            job = job._replace(host_bytes=host_bytes, then_passes=True)
            figures = self.time(job)
            if figures["ram_bytes"] <= ram_bytes:
                break
        return self.time_beside_fio(job) | {"host_bytes": host_bytes}

    def time_in_turn(self, *takers: Callable[[], Figures], rounds: int = 5) -> list[Figures]:
        """Where a moment's noise would decide: each one's median round."""
        taken = [[take() for take in takers] for _ in range(rounds)]
        return [median_of(each) for each in zip(*taken, strict=True)]

    def launcher(self, job: Step | Update) -> Callable[[], Figures]:
        print(f"  {job!r}", file=sys.stderr)
        return lambda: self._launch(job)

    def time_kernel(self, state: str) -> Figures:
        """Overspill's update in RAM, from bf16 gradients to bf16 weights."""
        parameters = self.kernel_parameters
        command: list[str | Path] = [Path(sys.executable).with_name("overspill"), "bench", "adam"]
        command += ["--json", f"--params={parameters}", f"--state={state}"]
        report = json.loads(run(command))["ram"]
        limit = report["seconds"] * report["share_of_limit"]
        return {"seconds": report["seconds"], "limit_seconds": limit, "parameters": parameters}

    def kernel(self, state: str) -> Figures:
        return self._once(f"bench adam --state {state}", True, lambda: self.time_kernel(state))

    def _disk_rates(self, figures: Figures, seconds: float) -> Figures:
        """fio's best in short trials, and what that setting keeps up for as long as a run took."""
        reads = round(5 * figures["read_bytes"] / figures["disk_bytes"]) / 5
        with fio_like(self.folder, figures) as rate:
            trials = self._fio_settings.get(reads, SWEEP)
            best_first = sorted(((rate(each, 1), each) for each in trials), reverse=True)
            self._fio_settings[reads] = [each for _, each in best_first[:3]]
            best_rate, best = best_first[0]
            kept_up = rate(best, min(max(seconds, 2), 30))
            return {
                "best_disk_rate": max(best_rate, kept_up),
                "disk_rate": kept_up,
                "stolen_per_byte": stolen_per_byte(functools.partial(rate, best)),
            }


def median_of(rounds: tuple[Figures, ...]) -> Figures:
    middle = statistics.median_low(each["seconds"] for each in rounds)
    return next(each for each in rounds if each["seconds"] == middle)
