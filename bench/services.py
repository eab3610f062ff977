"""Time saves and loads beside fio, and then export, verification and generation."""

import argparse
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from against_fio import run_json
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


def fio_seconds(folder: Path, read: int, written: int, new_file: bool) -> float:
    """Its best for reading and writing that much at once. A new file is synced, as a save's is."""
    times: list[float] = []
    for block in ("1m", "4m"):
        command = ["fio", "--ioengine=io_uring", "--direct=1", "--iodepth=16", f"--bs={block}"]
        command += ["--output-format=json", f"--directory={folder}"]
        if read > 2**24:
            command += [
                "--name=read",
                "--rw=read",
                f"--size={min(read, 2**32)}",
                f"--io_size={read}",
            ]
        if written > 2**24:
            fresh = ["--name=new", "--unlink=1", "--end_fsync=1"]
            command += fresh if new_file else ["--name=old", "--overwrite=1"]
            command += ["--rw=write", f"--size={written}"]
        jobs = run_json(command, env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
        times.append(max(job["job_runtime"] for job in jobs["jobs"]) / 1e3)
    return min(times)


def measure(parameters: float, offload: str, folder: Path) -> None:
    job = llama(parameters)._replace(offload=offload)
    engine = open_engine(job._replace(host_bytes=2**28) if offload == "nvme" else job, folder)
    for _ in range(2):
        train_step(engine, job)
    engine.wait()
    saved = folder / "saved"
    shares: dict[str, list[float]] = {"save": [], "load": []}
    for _ in range(3):
        shutil.rmtree(saved, ignore_errors=True)
        for name, call in {"save": engine.save_checkpoint, "load": engine.load_checkpoint}.items():
            seconds, read, written = timed(functools.partial(call, saved))
            best = fio_seconds(folder, read, written, new_file=name == "save")
            shares[name].append(best / seconds)
            print(f"{name}: {seconds:.3g} s, {(read + written) / seconds / 1e9:.2f} GB/s")
    for name, each in shares.items():
        print(f"{name}, median of the rounds: {statistics.median(each):.0%} of fio's best")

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
