"""The C example, built as a user builds it: against the installed library, through pkg-config."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from ranks_support import MPIRUN
from test_manual import blocks

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def build():
    if not (ROOT / "build/c/build.ninja").exists():
        pytest.skip("./dev test makes build/c")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as stage:
        install = ["meson", "install", "--quiet", "-C", ROOT / "build/c", "--destdir", stage]
        subprocess.run(install, check=True)
        (description,) = Path(stage).rglob("overspill.pc")
        prefix = f"--define-variable=prefix={stage}/usr/local"
        flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", prefix, description])
        flags += subprocess.check_output(["pkg-config", "--cflags", "--libs", "openblas"])

        def build_program(source):
            program, search = Path(stage, source.stem), f"-Wl,-rpath,{description.parents[1]}"
            command = ["cc", "-O2", source, "-o", program, *flags.split(), search, "-lm"]
            subprocess.run(command, check=True)
            return program

        yield build_program


def test_the_manual_s_program(build, tmp_path):
    (tmp_path / "main.c").write_text(blocks("docs/c-api.md", "c")[0])
    assert abs(float(subprocess.check_output(build(tmp_path / "main.c")))) < 0.01


@pytest.mark.parametrize("launcher", [[], [*MPIRUN, "-n", "2"]], ids=["alone", "mpirun"])
def test_it_learns_from_disk_and_resumes(build, swap, launcher):
    trainer = build(ROOT / "examples/train_bytes.c")

    def losses(checkpoints, steps):
        files = ROOT / "examples/train_bytes.json", ROOT / "LICENSE", checkpoints
        output = subprocess.check_output(
            [*launcher, trainer, *files, str(steps)],
            cwd=swap.parent,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            text=True,
        )
        assert int(re.search(r"read (\d+) MB", output)[1]) > 50
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    unbroken = losses("unbroken", 30)
    assert unbroken[-1] < 0.6 * unbroken[0]
    assert losses("broken", 15) + losses("broken", 30) == unbroken
