"""Compare the update from disk with fio's best rate for the same mix of reads and writes.

Rounds of `overspill bench adam` alternate with rounds of fio, so that both meet the same disk.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """The fio options that are swept, under fio's names."""

    rw: str
    bs: str
    iodepth: int
    numjobs: int

    def options(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self._asdict().items()]


SWEEP = [
    Setting(*values)
    for values in itertools.product(("rw", "randrw"), ("1m", "4m"), (8, 32), (1, 2))
]


def run_json(command: list[str], **options: Any) -> Any:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False, **options)
    if done.returncode != 0:
        print(f"{command[0]} failed with status {done.returncode}", file=sys.stderr)
        sys.exit(2 if done.returncode == 2 else 1)
    return json.loads(done.stdout)


def fio_rate(scratch: str, file_bytes: int, options: list[str]) -> float:
    """Bytes read plus bytes written, per second."""
    command = ["fio", "--name=swap", "--filename=swap", f"--size={file_bytes}", *options]
    command += ["--ioengine=io_uring", "--direct=1", "--group_reporting", "--output-format=json"]
    # The engine's buffers are huge pages, so fio's must be too.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    job = run_json(command, cwd=scratch, env=environment)["jobs"][0]
    return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])


@contextlib.contextmanager
def fio_like(
    folder: Path, traffic: dict[str, float]
) -> Iterator[Callable[[Setting, float], float]]:
    """Gives the rate of a setting over some seconds, with that file size and share of reads."""
    file_bytes = int(traffic["file_bytes"])
    reads = traffic["read_bytes"] / (traffic["read_bytes"] + traffic["written_bytes"])
    with tempfile.TemporaryDirectory(prefix="fio-", dir=folder) as scratch:

        def rate(setting: Setting, seconds: float) -> float:
            mix = [f"--rwmixread={round(100 * reads)}", "--time_based"]
            mix.append(f"--runtime={seconds * 1e3:.0f}ms")
            return fio_rate(scratch, file_bytes, mix + setting.options())

        # Reads of unwritten space never reach the disk.
        fio_rate(scratch, file_bytes, Setting("write", "4m", 8, 1).options())
        yield rate


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options, such as --params, go to `overspill bench adam`."
    )
    beside_python = shutil.which("overspill", path=Path(sys.executable).parent)
    parser.add_argument("folder", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=2, help="for each fio setting; default: 2")
    parser.add_argument("--overspill", default=beside_python or "overspill", help="the command")
    arguments, others = parser.parse_known_args()
    arguments.others = others
    if arguments.rounds < 1 or arguments.seconds < 0.001:
        parser.error("--rounds and --seconds must be positive")
    for program in ("fio", arguments.overspill):
        if not shutil.which(program):
            parser.error(f"{program} is not installed")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    bench = [arguments.overspill, "bench", "adam", str(arguments.folder), "--json"]
    disk_shares, ram_shares = [], []
    for number in range(1, arguments.rounds + 1):
        report = run_json(bench + arguments.others)
        disk, ram = report["disk"], report["ram"]
        with fio_like(arguments.folder, disk) as rate:
            best, setting = max((rate(each, arguments.seconds), each) for each in SWEEP)
        disk_shares.append(disk["bytes_per_second"] / best)
        ram_shares.append(ram["share_of_limit"])
        print(
            f"round {number}: disk {disk['bytes_per_second'] / 1e9:.2f} GB/s,"
            f" fio {best / 1e9:.2f} ({' '.join(setting.options())});"
            f" RAM {ram['bytes_per_second'] / 1e9:.2f} GB/s,"
            f" loop {ram['limit_bytes_per_second'] / 1e9:.2f}",
            flush=True,
        )
    print("Median of the rounds:")
    print(f"  update from disk / fio's best             {statistics.median(disk_shares):.0%}")
    print(f"  update from RAM / read-modify-write loop  {statistics.median(ram_shares):.0%}")


if __name__ == "__main__":
    main()
