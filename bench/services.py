"""Time steps, checkpoints, export, loading and generation through Python, C and the command line.

Beside each is fio's time for the bytes that Python's run moved, at the better of two settings.
Python runs a Llama, and C a synthetic model of that size, whose passes compute less. On NVMe,
host_memory is one byte for each parameter. Run it in a checkout.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import overspill
import torch
import transformers
from against_fio import run_json
from compare.jobs import Step, llama
from compare.runner import ENVIRONMENT
from compare.time_steps import counters, make_config, open_engine, train_step

BUILD = Path(__file__).resolve().parents[1] / "build/python"
PROGRAMS = Path(sys.executable).parent
ROUNDS, TOKENS = 3, 8

Timing = tuple[float, int, int]  # seconds, and the bytes read and written


def timed(work: Callable[[], object], parts: int = 1) -> Timing:
    """The median round, for each of the `parts` that the work has."""
    rounds = []
    for _ in range(ROUNDS):
        before, start = counters(), time.perf_counter()
        work()
        seconds, after = time.perf_counter() - start, counters()
        read, written = (int(after[key] - before[key]) for key in ("read_bytes", "written_bytes"))
        rounds.append((seconds / parts, read // parts, written // parts))
    return statistics.median_low(rounds)


def time_engine(job: Step, folder: Path) -> dict[str, Timing]:
    engine = open_engine(job, folder)
    for _ in range(2):
        train_step(engine, job)
    figures = {"step": timed(lambda: train_step(engine, job))}
    engine.wait()
    prompt, length = torch.ones(1, 4, dtype=torch.long), 4 + TOKENS
    figures["save"] = timed(lambda: engine.save_checkpoint(folder))
    figures["load"] = timed(lambda: engine.load_checkpoint(folder))
    figures["export"] = timed(lambda: engine.save_16bit_model(folder, "model.safetensors"))
    figures["token"] = timed(
        lambda: engine.generate(prompt, min_length=length, max_length=length, use_cache=True),
        TOKENS,
    )
    engine.close()
    return figures


def time_pretrained(job: Step, folder: Path) -> Timing:
    """From an export on the disk to a model that is ready to train."""
    config = make_config(job, folder)

    def load() -> None:
        for file in folder.glob("*.safetensors"):
            with file.open() as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with overspill.zero.Init(config_dict_or_path=config):
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        overspill.initialize(model=model, config=config)[0].close()

    return timed(load)


def fio_seconds(folder: Path, read: int, written: int, new_file: bool) -> float:
    """Its time for reading and writing that much at once. A new file is synced, as a save's is."""
    times: list[float] = []
    for block, depth in (("1m", 16), ("4m", 32)):
        command = ["fio", "--ioengine=io_uring", "--direct=1", f"--iodepth={depth}"]
        command += [f"--bs={block}"]
        command += ["--output-format=json", f"--directory={folder}"]
        if read > 2**22:
            size = min(read, 2**31)
            command += ["--name=read", "--rw=read", f"--size={size}", f"--io_size={read}"]
        if written > 2**22:
            fresh = ["--name=new", "--unlink=1", "--end_fsync=1"]
            command += fresh if new_file else ["--name=old", "--overwrite=1"]
            command += ["--rw=write", f"--size={written}"]
        times.append(max(job["job_runtime"] for job in run_json(command)["jobs"]) / 1e3)
    return min(times)


def as_rank(job: Step, folder: Path) -> None:
    figures = time_engine(job, folder)
    if os.environ["RANK"] == "0":
        (folder / "figures.json").write_text(json.dumps(figures))


def through_python(job: Step, folder: Path, ranks: int) -> dict[str, Timing]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += [f"--nproc-per-node={ranks}", __file__, str(folder), "--as-rank", json.dumps(job)]
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks))}
    subprocess.run(launcher, env=os.environ | threads, check=True)
    return dict(json.loads((folder / "figures.json").read_text()))


def through_c(job: Step, parameters: int, folder: Path, ranks: int) -> dict[str, float]:
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    arguments = [folder, parameters, job.offload, job.host_bytes or "auto"]
    program = [str(BUILD / "time_services"), *map(str, arguments)]
    return dict(run_json([*launcher, "-n", str(ranks), *program]))


def through_command(folder: Path) -> dict[str, Timing]:
    def run(*arguments: str | Path) -> Timing:
        command: list[str | Path] = [PROGRAMS / "overspill", "checkpoint", *arguments]
        return timed(lambda: subprocess.check_output(command))

    exported = folder / "exported"
    return {"verify": run("verify", folder), "export a checkpoint": run("export", folder, exported)}


def measure(parameters: float, offload: str, ranks: int, scratch: Path) -> None:
    job = llama(parameters)._replace(offload=offload)
    if offload == "nvme":
        job = job._replace(host_bytes=int(parameters / ranks))
    folder = scratch / "run"
    folder.mkdir()
    in_python = through_python(job, folder, ranks)
    by_command = through_command(folder) if ranks == 1 else {}
    if ranks == 1:
        in_python["from_pretrained"] = time_pretrained(job, folder / "exported")
    shutil.rmtree(folder)
    in_c = through_c(job, int(parameters), folder, ranks)
    in_c |= {name: timing[0] for name, timing in by_command.items()}
    shutil.rmtree(folder)

    print(f"\n{parameters:.3g} parameters, {offload}, {ranks} rank(s); seconds")
    print(f"{'':20}{'Python':>10}{'C':>10}{'fio':>10}")
    for name, (seconds, read, written) in (in_python | by_command).items():
        new_file = name.startswith(("save", "export"))
        moved = ranks == 1 and max(read, written) > 2**22
        best = fio_seconds(scratch, read, written, new_file) if moved else None
        cells = (seconds if name in in_python else None, in_c.get(name), best)
        print(f"{name:20}", *(f"{cell:9.3g}" if cell else " " * 9 for cell in cells), flush=True)
    for file in scratch.iterdir():
        file.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("folder", type=Path, help="a folder on the disk to measure")
    option("--params", type=float, nargs="+", default=[1e7, 3e8], help="default: 1e7 3e8")
    option("--ranks", type=int, nargs="+", default=[1, 2], help="default: 1 2")
    option("--offload", choices=["nvme", "cpu"], default="nvme")
    option("--as-rank", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if arguments.as_rank:
        as_rank(Step(*arguments.as_rank), arguments.folder)
        return
    os.environ.update(ENVIRONMENT)
    subprocess.run([PROGRAMS / "ninja", "--quiet", "-C", BUILD, "time_services"], check=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        for parameters, ranks in itertools.product(arguments.params, arguments.ranks):
            measure(parameters, arguments.offload, ranks, Path(scratch))


if __name__ == "__main__":
    main()
