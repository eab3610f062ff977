"""Time saves and loads beside fio, and then export, verification and generation."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from against_fio import fio_best
from compare.jobs import llama
from compare.time_steps import open_engine, proc_number, train_step


def timed(work: Callable[[], object]) -> tuple[float, int, int]:
    """Seconds, and the bytes that this process read and wrote."""
    read, written = proc_number("io", "read_bytes"), proc_number("io", "write_bytes")
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return (
        seconds,
        proc_number("io", "read_bytes") - read,
        proc_number("io", "write_bytes") - written,
    )


def measure(parameters: float, offload: str, folder: Path) -> None:
    job = llama(parameters)._replace(offload=offload)
    engine = open_engine(job._replace(host_bytes=2**28) if offload == "nvme" else job, folder)
    for _ in range(2):
        train_step(engine, job)
    engine.wait()
    saved = folder / "saved"
    for name, call in {"save": engine.save_checkpoint, "load": engine.load_checkpoint}.items():
        rounds = [timed(lambda: call(saved, "tag")) for _ in range(3)]  # noqa: B023
        seconds, read, written = statistics.median_low(rounds)
        shape = {"file_bytes": 12 * parameters, "read_bytes": read, "written_bytes": written}
        rate, best = (read + written) / seconds, fio_best(folder, shape, 0.7)[0]
        print(f"{name}: {seconds:.3g} s, {rate / 1e9:.2f} GB/s, {rate / best:.0%} of fio's best")

    command: list[str | Path] = [Path(sys.executable).with_name("overspill"), "checkpoint"]
    prompt = torch.ones(1, 4, dtype=torch.long)
    others: dict[str, Callable[[], object]] = {
        "verify, by the command": lambda: subprocess.check_output([*command, "verify", saved]),
        "export, by the command": lambda: subprocess.check_output(
            [*command, "export", saved, folder / "exported", "--dtype=bf16"]
        ),
        "state_dict for save_pretrained": engine._zero3_consolidated_16bit_state_dict,
        "generate 10 tokens": lambda: engine.generate(prompt, min_length=14, max_length=14),
    }
    for name, work in others.items():
        print(f"{name}: {timed(work)[0]:.3g} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--params", type=float, default=3e8, help="default: 3e8")
    parser.add_argument("--offload", choices=["nvme", "cpu"], default="nvme")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        measure(arguments.params, arguments.offload, Path(scratch))


if __name__ == "__main__":
    main()
