"""The `overspill` command: structure, exit statuses, messages and byte counts, never speed."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

COMMAND = Path(sys.executable).with_name("overspill")
MIB = 2**20
PARAMETERS = 20_000_000
SPILLING = ("--params", "2e7", "--host-memory", "32MiB")


def run(*arguments: object, **streams: Any) -> subprocess.CompletedProcess[str]:
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, text=True, timeout=300, check=False, **streams)


def bench(*arguments: object) -> Any:
    done = run("bench", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_refused(done: subprocess.CompletedProcess[str], message: str) -> None:
    assert (done.returncode, done.stdout) == (2, "")
    assert message in " ".join(done.stderr.split())


@pytest.fixture
def folder() -> Iterator[Path]:
    """A swap folder that does not exist yet and must be left empty. /tmp is often in RAM."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as parent:
        path = Path(parent, 'swap "é" \\')
        yield path
        assert not list(path.glob("*"))


def test_version() -> None:
    assert re.fullmatch(r"overspill \d+\.\d+\.\d+\n", run("--version").stdout)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("", "bench --version"),
        ("bench", "io copy adam step"),
        ("bench io", "FOLDER --size --json"),
        ("bench copy", "--params --device-memory --json"),
        ("bench adam", "[FOLDER] --device --params --dtype --threads --json"),
        ("bench step", "FOLDER --host-memory --device-memory --offload --json"),
    ],
)
def test_help_at_every_level(path: str, words: str) -> None:
    done = run(*path.split(), "--help")
    assert done.returncode == 0
    assert done.stdout.startswith(f"Usage: overspill {path}")
    assert [word for word in words.split() if word not in done.stdout] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Usage: overspill"),
        ("train", "unknown command 'train'"),
        ("bench", "Usage: overspill bench"),
        ("bench io", "FOLDER is missing"),
        ("bench io one two", "Too many arguments"),
        ("bench io --size lots", "--size takes a size"),
        ("bench io --size 0", "--size takes a size"),
        ("bench adam --fast", "unrecognized option '--fast'"),
        ("bench adam --dtype int8", "--dtype takes fp32, bf16 or fp16, not 'int8'"),
        *((f"bench adam --params={bad}", "--params") for bad in ("0", "1.5", "nan", "1e30", "2k")),
        ("bench adam --device tpu", "--device takes cpu or cuda, not 'tpu'"),
        ("bench adam folder --device cuda", "leave out FOLDER"),
        ("bench copy folder", "Too many arguments"),
        ("bench step", "FOLDER is missing"),
        ("bench step --offload cpu --tensor-params 4", "raise --tensor-params"),
        ("bench step --offload cpu --host-memory lots", "host_memory"),
        ("bench step --offload cpu --params 1e7 --host-memory 1MiB --json", "host_memory"),
    ],
)
def test_bad_input(arguments: str, message: str) -> None:
    assert_refused(run(*arguments.split()), message)


@pytest.mark.parametrize("name", ["io", "adam", "step"])
def test_bad_folder(name: str, tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    path = tmp_path / "file" / "swap"
    assert_refused(run("bench", name, path), str(path))


@pytest.mark.parametrize("name", ["copy", "adam --device cuda", "step --device cuda --offload cpu"])
def test_no_gpu(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_refused(run("bench", *name.split()), "GPU")


def test_full_folder(folder: Path) -> None:
    assert_refused(run("bench", "io", folder, "--size", "1000000GiB"), "too full")


def test_lost_output_is_a_failure() -> None:
    with Path("/dev/full").open("w") as full:
        done = run("bench", "adam", "--params", "1e4", stdout=full)
    assert done.returncode == 1
    assert "cannot be written" in done.stderr


def test_progress_only_on_a_terminal() -> None:
    arguments = ("bench", "adam", "--params", "1e4")
    assert run(*arguments).stderr == ""
    screen, terminal = pty.openpty()
    done = run(*arguments, "--json", stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # how a pseudo-terminal reports its end
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert b"Updating from RAM" in shown
    assert json.loads(done.stdout)


def test_io_advises_the_default_unless_clearly_beaten(folder: Path) -> None:
    report = bench("io", folder, "--size", "8MiB", "--io", "threads")
    assert report["job"] == {"folder": str(folder), "file_bytes": 8 * MIB, "io": "threads"}
    rates = {
        (trial["block_size"], trial["queue_depth"]): trial["bytes_per_second"]
        for trial in report["sweep"]["trials"]
    }
    advised, default = (
        (report[k]["block_size"], report[k]["queue_depth"]) for k in ("aio", "default")
    )
    assert min(rates.values()) > 0
    assert default in rates
    beaten = report["default"]["share_of_limit"] < 1 / 1.05
    assert advised == (max(rates, key=rates.__getitem__) if beaten else default)


def test_io_ends_with_a_section_to_paste(folder: Path) -> None:
    last_line = run("bench", "io", folder, "--size", "4MiB").stdout.splitlines()[-1]
    assert json.loads("{" + last_line + "}")["aio"].keys() == {"block_size", "queue_depth"}


def test_step_with_compact_state(folder: Path) -> None:
    report = bench("step", folder, "--params", "4e6", "--host-memory", "2MiB", "--state", "int8")
    assert report["job"]["state"] == "int8"
    assert report["disk"]["state_bytes"] == pytest.approx(3.25 * 4e6, rel=0.05)


@pytest.mark.parametrize(
    ("dtype", "read", "written"), [("bf16", 14, 12), ("fp16", 16, 14), ("fp32", 16, 12)]
)
def test_adam_from_ram(dtype: str, read: int, written: int) -> None:
    report = bench("adam", "--params", 2**20, "--dtype", dtype, "--threads", 2)
    ram = report["ram"]
    assert "disk" not in report
    assert (ram["read_bytes"], ram["written_bytes"]) == (read * 2**20, written * 2**20)
    assert ram["bytes_per_second"] == pytest.approx((read + written) * 2**20 / ram["seconds"])
    assert ram["limit_bytes_per_second"] > 0


def test_adam_from_disk(folder: Path) -> None:
    disk = bench("adam", folder, *SPILLING)["disk"]
    assert 12 < disk["read_bytes"] / PARAMETERS < 15
    assert 6 < disk["written_bytes"] / PARAMETERS < 9  # half of the moments lag
    assert disk["limit_bytes_per_second"] > 0


def test_adam_refuses_to_pass_off_ram_as_disk(folder: Path) -> None:
    assert_refused(run("bench", "adam", folder, "--params", "1e5"), "fits in host_memory")


def test_step_from_disk(folder: Path) -> None:
    report = bench("step", folder, *SPILLING, "--device-memory", "16MiB")
    assert report["run"]["last_loss"] < report["run"]["first_loss"]
    assert report["host"]["peak_bytes"] <= 32 * MIB
    assert report["device"]["peak_bytes"] <= 16 * MIB
    assert report["run"]["peak_rss_bytes"] < report["disk"]["state_bytes"]
    # At this size, padding and the transfers in flight at either end of the timing both show.
    assert 21 < report["step"]["engine_disk_bytes_per_parameter"] < 30
    assert (report["step"]["disk_bytes_per_parameter"] or 0) < 30
    assert report["step"]["limit_seconds"] > 0


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_step_trains_alike_in_every_tier(dtype: str, folder: Path) -> None:
    job = ("--params", "4e6", "--dtype", dtype, "--accumulate", 2, "--steps", 1)
    none, cpu = (bench("step", *job, "--offload", tier) for tier in ("none", "cpu"))
    nvme = bench("step", folder, *job, "--host-memory", "32MiB")
    assert cpu["step"]["engine_disk_bytes_per_parameter"] == 0
    assert nvme["step"]["engine_disk_bytes_per_parameter"] > 0
    assert none["run"]["last_loss"] == cpu["run"]["last_loss"] == nvme["run"]["last_loss"]
    assert nvme["run"]["last_loss"] < nvme["run"]["first_loss"]


def test_tensor_params_sets_the_shape() -> None:
    job = ("step", "--offload", "cpu", "--params", "1e6", "--tensor-params")
    small, large = (bench(*job, size)["job"] for size in ("1e4", "1e5"))
    assert small["tensors"] > 5 * large["tensors"]
