#!/usr/bin/env python3
"""Runs Overspill's GPU checks and benchmarks, and writes one report. Exits 1 if any fails."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
TOTAL_SECONDS = 460
SANITIZER = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
SURVEY = """
import os, platform, torch, overspill
print(platform.platform(), os.cpu_count(), "cores, Python", platform.python_version())
print("torch", torch.__version__, "and", overspill.__file__)
print("GPU:", torch.cuda.get_device_properties(0) if torch.cuda.is_available() else "none")
print("Several GPUs:", torch.cuda.device_count() > 1)
"""


def checks(scratch):
    """Yields (name, seconds allowed, command). The most telling come first."""

    def pytest(words):
        options = [
            "-q",
            "-rsP",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "--basetemp",
            scratch / "t",
        ]
        return [sys.executable, "-m", "pytest", *options, BUNDLE / "tests/gpu", "-k", words]

    def bench(words, *more):
        return [BUNDLE / "bin/overspill", "bench", *words.split(), *more]

    def sanitized(tool, command):
        return [SANITIZER, "--error-exitcode", "1", "--tool", tool, *command]

    on_cpu = ["env", "CUDA_VISIBLE_DEVICES=", "REHEARSE_ON_CPU=1"]
    step = "step --device cuda --params"
    yield "CPU: the command", 20, bench("step --params 1e6 --offload cpu")
    yield "CPU: the package", 60, on_cpu + pytest("as_the_cpu and bfloat16 and disk")
    yield "the same bits in every tier and on side streams", 70, pytest("same_bits")
    yield "parity with PyTorch", 90, pytest("test_parity")
    yield "NCCL: parity, and the bits of a host transport", 120, pytest("over_nccl")
    yield "NCCL: a rank that dies", 50, pytest("nccl_peer")
    yield "two ranks on one GPU", 60, pytest("share_a_gpu")
    yield "bench copy (aim: 90% of the limit)", 30, bench("copy")
    yield "bench adam", 30, bench("adam --device cuda --params 5e8")
    # Between them these launch both kernels, on ragged sizes, and copy in all directions.
    small = f"{step} 1000003 --steps 1 --accumulate 2 --offload"
    for tool in ("memcheck", "racecheck", "initcheck", "synccheck"):
        yield f"compute-sanitizer {tool}", 20, sanitized(tool, bench(f"{small} none"))
    paged = bench(f"{small} cpu --device-memory 1MiB")
    yield "compute-sanitizer memcheck, paged", 20, sanitized("memcheck", paged)
    yield "3e9 parameters in 8 GiB", 130, pytest("three_billion")
    yield "against FSDP2 (aim: speedup 2)", 110, [sys.executable, BUNDLE / "bench/against_fsdp.py"]
    tight = "--device-memory 512MiB --host-memory 1GiB"
    yield "bench step, from disk", 60, bench(f"{step} 3e8 {tight}", scratch)
    # PyTorch's libraries probe the driver with calls that are meant to fail.
    whole = ["--report-api-errors", "no", *pytest("side_streams")]
    yield "compute-sanitizer memcheck, PyTorch", 90, sanitized("memcheck", whole)


def run(command, seconds):
    """Returns the verdict and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            child = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        except OSError as error:
            return "FAILED", str(error)
        try:
            verdict = "passed" if child.wait(seconds) == 0 else f"FAILED (exit {child.returncode})"
        except subprocess.TimeoutExpired:
            verdict = "FAILED (out of time)"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        return verdict, output.read()


def prepend(variable, *folders):
    paths = [*(str(BUNDLE / folder) for folder in folders), os.environ.get(variable)]
    os.environ[variable] = os.pathsep.join(filter(None, paths))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--report", type=Path, default="gpu-report.txt", help="default: %(default)s"
    )
    parser.add_argument("--swap", default="/var/tmp", help="a folder on disk; default: %(default)s")
    parser.add_argument("--only", default="", help="run the checks whose names contain this")
    arguments = parser.parse_args()
    if not os.access(arguments.swap, os.W_OK):
        parser.error(f"{arguments.swap} is not a folder that can be written")
    prepend("LD_LIBRARY_PATH", "lib")
    prepend("PYTHONPATH", "python", "tests/python", "bench")
    os.environ.update(PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1")

    deadline = time.monotonic() + TOTAL_SECONDS
    summary, details = [], []

    def check(name, seconds, command, skip=None):
        start = time.monotonic()
        if not skip and start >= deadline:
            verdict, output = "FAILED (no time left)", ""
        elif skip:
            verdict, output = f"skipped ({skip})", ""
        else:
            verdict, output = run(command, min(seconds, deadline - start))
            details.append(f"\n==== {name}: {verdict}\n{output}")
        summary.append(f"{verdict:<24}{time.monotonic() - start:5.0f} s  {name}\n")
        print(summary[-1], end="", flush=True)
        # After every check, so that a run which is cut short still leaves a report.
        arguments.report.write_text("".join(summary + details))
        return output

    survey = check("the machine", 60, [sys.executable, "-c", SURVEY])
    has_gpu = "GPU: none" not in survey
    with tempfile.TemporaryDirectory(dir=arguments.swap) as scratch:
        for name, seconds, command in checks(Path(scratch)):
            skip = None
            if not has_gpu and not name.startswith("CPU"):
                skip = "no GPU"
            elif name.startswith("NCCL") and "Several GPUs: False" in survey:
                skip = "one GPU"
            elif command[0] == SANITIZER and not Path(SANITIZER).exists():
                skip = "not installed"
            if arguments.only in name:
                check(name, seconds, command, skip)
    print(f"The report is {arguments.report}")
    return any(line.startswith("FAILED") for line in summary)


if __name__ == "__main__":
    sys.exit(main())
