"""What the config asks to be shown of a run: progress, times, operations and TensorBoard."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._errors import InputError, UnsupportedError, announce

if TYPE_CHECKING:
    from ._engine import Engine


def _section(config: dict[str, Any], name: str) -> dict[str, Any] | None:
    """The values that are set, if the section is switched on."""
    section = config.get(name)
    if not (isinstance(section, dict) and section.get("enabled") is True):
        return None
    return {key: value for key, value in section.items() if value not in (None, "auto", "")}


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{key} cannot be written: {error}") from error


class _Board:
    """The curves that DeepSpeed writes, under its tags."""

    def __init__(self, settings: dict[str, Any]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            message = "tensorboard.enabled needs the package: pip install tensorboard"
            raise UnsupportedError(message) from error
        parts = settings.get("output_path", ""), settings.get("job_name", "DeepSpeedJobName")
        with _blaming("tensorboard.output_path"):
            self._writer = SummaryWriter(os.path.expanduser(os.path.join(*parts)))

    def write(self, figures: dict[str, float], samples: int) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(f"Train/Samples/{name}", value, samples)
        self._writer.flush()


class _Profiler:
    """Counts one step's floating-point operations with PyTorch's counter."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.step = max(1, settings.get("profile_step", 1))
        depth = settings.get("module_depth", -1) if settings.get("detailed", True) else 0
        self._depth = None if depth < 0 else depth + 1
        self._file = os.path.expanduser(settings.get("output_file", ""))
        if self._file:
            with _blaming("flops_profiler.output_file"):
                open(self._file, "a").close()
        self._counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            yield
        for module, operators in counter.get_flop_counts().items():
            self._counts[module] += sum(operators.values())

    def report(self, seconds: float) -> None:
        total = self._counts.pop("Global", 0)
        lines = [f"step {self.step}: {total:.4g} FLOP in {seconds:.3g} s on each rank"]
        lines.append("the forward pass, by module:" if total else "none ran through the engine")
        forward = max(self._counts.values(), default=0)
        for module, count in self._counts.items():
            if count and (self._depth is None or module.count(".") < self._depth):
                lines.append(f"{count:10.4g} {count / forward:6.1%}  {module}")
        if not self._file:
            announce("%s", "\n".join(lines))
            return
        with open(self._file, "w") as file:
            print(*lines, sep="\n", file=file)


class Monitor:
    """Rank 0 reports for all. A step's time runs from the end of the step before."""

    def __init__(self, config: dict[str, Any], rank: int) -> None:
        board, profiler = _section(config, "tensorboard"), _section(config, "flops_profiler")
        self._board = _Board(board) if board and rank == 0 else None
        self._profiler = _Profiler(profiler) if profiler and rank == 0 else None
        self._breaks_down = config.get("wall_clock_breakdown") is True
        self._losses: list[Tensor] = []
        self._waited: dict[str, float] = {}
        self._since = 0.0

    def watching(self, engine: Engine) -> contextlib.AbstractContextManager[None]:
        """For a forward or a backward pass."""
        if not self._since:
            self._take_times(engine)
        profiler = self._profiler
        if profiler and engine.global_steps + 1 == profiler.step and torch.is_grad_enabled():
            return profiler.counting()
        return contextlib.nullcontext()

    def note_loss(self, loss: Tensor) -> None:
        if self._board:
            self._losses.append(loss.detach().float())

    def _take_times(self, engine: Engine) -> dict[str, float]:
        """Seconds since the last call, by what they went on."""
        now, waited = time.perf_counter(), engine.stats()["waits"]
        waits = {cause: seconds - self._waited.get(cause, 0) for cause, seconds in waited.items()}
        total = now - self._since if self._since else sum(waits.values())
        self._since, self._waited = now, waited
        return {"total": total, "compute": total - sum(waits.values()), **waits}

    def end_step(self, engine: Engine) -> None:
        step, interval = engine.global_steps, engine.steps_per_print()
        prints = interval is not None and step % interval == 0
        if prints:
            figures = step, engine.skipped_steps, engine.get_lr(), engine.get_global_grad_norm()
            announce("step %d (%d skipped): lr %s, gradient norm %.4g", *figures)
        if not (self._breaks_down or self._profiler or self._board):
            return
        timed, times = self._since > 0, self._take_times(engine)
        if self._breaks_down and timed and (prints or interval is None):
            announce(
                "step %d took %.3f s: compute %.3f; waiting on disk %.3f, copies %.3f, ranks %.3f, "
                "the update %.3f",
                step,
                *times.values(),
            )
        if self._profiler and step == self._profiler.step:
            self._profiler.report(times["total"])
        if self._board:
            self._board.write(self._curves(engine, times), engine.global_samples)

    def _curves(self, engine: Engine, times: dict[str, float]) -> dict[str, float]:
        curves = {"lr": engine.get_lr()[0], "grad_norm": engine.get_global_grad_norm() or 0.0}
        if self._losses:
            curves["train_loss"] = float(torch.stack(self._losses).sum())
            self._losses.clear()
        if engine.optimizer and engine.fp16_enabled():
            curves["loss_scale"] = engine.optimizer.loss_scale
        return curves | {f"elapsed_time_ms_{part}": 1e3 * each for part, each in times.items()}
