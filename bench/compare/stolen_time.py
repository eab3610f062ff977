"""What a virtual disk costs in CPU time: a hypervisor may serve it on the guest's own cores."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

TRIAL_SECONDS = 4


def stolen_seconds() -> float:
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def cores_kept_busy() -> Iterator[None]:
    """Time is stolen only from a core that has work."""
    spin = "import os\nparent = os.getppid()\nos.nice(19)\nwhile os.getppid() == parent: pass"
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
            stack.callback(spinner.kill)
        yield


def stolen_per_byte(rate_over: Callable[[float], float]) -> float:
    """Core seconds, beyond what is stolen while the disk is idle."""
    with cores_kept_busy():
        start = stolen_seconds()
        time.sleep(TRIAL_SECONDS)
        middle = stolen_seconds()
        moved_bytes = TRIAL_SECONDS * rate_over(TRIAL_SECONDS)
        return max(0, stolen_seconds() - middle - (middle - start)) / moved_bytes
