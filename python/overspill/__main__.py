"""python -m overspill: runs a script or a module with Overspill in DeepSpeed's place."""

import argparse
import os
import runpy
import sys

from . import enable


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m overspill",
        usage="%(prog)s [-m] SCRIPT [ARGUMENT...]",
        description="Runs a script with Overspill answering wherever it asks for DeepSpeed.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    # The deepspeed launcher and torch.distributed.launch put this first.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("name a script, or a module after -m")
    target = arguments.command[0]
    if not (arguments.is_module or os.path.exists(target)):
        parser.error(f"there is no script {target!r}")

    sys.argv = arguments.command
    if arguments.local_rank is not None:
        sys.argv.insert(1, f"--local_rank={arguments.local_rank}")
    enable()
    if arguments.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    # As `python SCRIPT` would have it, in place of the working folder.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main()
