"""Time Overspill against DeepSpeed and plain PyTorch, on the CPU, and print the table.

With no ROW, everything is measured anew. Named rows measure Overspill again, and reuse the peers'
slow figures from the last run of that size. The status is 1 if a row could not be measured.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from . import report
from .rows import FULL_PARAMETERS, ROWS, Line
from .runner import MeasurementError, Runner

ROOT = Path(__file__).resolve().parents[2]
MARK = "<!-- written by ./dev bench --docs -->\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    option = parser.add_argument
    option("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    option("--params", type=float, default=FULL_PARAMETERS, help="the main model's size (1.26e9)")
    option("--folder", type=Path, default=ROOT / "build/swap", help="on the disk to measure")
    option("--output", type=Path, default=ROOT / "build/bench", help="the folder for results")
    option("--deepspeed", type=Path, default=ROOT / "build/deepspeed", help="its environment")
    option("--fresh", action="store_true", help="measure the named rows' peers again too")
    option("--docs", action="store_true", help="put the table and the plot in docs/performance.md")
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if not 1e7 <= arguments.params <= 1e12:
        parser.error("--params must be from 1e7 to 1e12")
    return arguments


def measure(runner: Runner, names: list[str]) -> bool:
    """Returns whether every row could be measured."""
    rows = runner.results["rows"]
    for name in names:
        print(f"==> {name}", file=sys.stderr)
        rows.pop(name, None)
        try:
            rows[name] = [dataclasses.asdict(line) for line in ROWS[name](runner)]
        except MeasurementError as error:
            print(f"{name} failed with {error}", file=sys.stderr)
        runner.save()
    return all(name in rows for name in names)


def publish(table: str, plot: str) -> None:
    page = ROOT / "docs/performance.md"
    before, _, after = page.read_text().split(MARK)
    figures = f"\n![Speed over the peer in each case](performance.svg)\n\n{table}\n"
    page.write_text(MARK.join([before, figures, after]))
    page.with_suffix(".svg").write_text(plot)


def main() -> int:
    arguments = parse_arguments()
    for folder in (arguments.folder, arguments.output):
        folder.mkdir(parents=True, exist_ok=True)
    file = arguments.output / f"{arguments.params:.0f}.json"
    runner = Runner(
        arguments.params, arguments.folder.resolve(), arguments.deepspeed.resolve(), file
    )
    if arguments.rows and file.exists():
        runner.results = json.loads(file.read_text())
    if arguments.fresh:
        runner.results["peers"] = {}
    complete = measure(runner, arguments.rows or list(ROWS))

    lines = [Line(**line) for name in ROWS for line in runner.results["rows"].get(name, [])]
    if lines:
        table, plot = report.table(lines), report.plot(lines)
        file.with_suffix(".svg").write_text(plot)
        print(table, end="")
        if arguments.docs and complete:
            publish(table, plot)
    return 0 if complete else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"error: {error}")
