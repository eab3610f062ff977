"""Compare what `overspill plan` expects of three Llamas with what training them measures.

Exits 1 if memory or traffic is off by more than 5%, or the step time by more than 25%.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compare.jobs import Step, llama
from compare.time_steps import counters, make_config, open_engine, train_step

MIB = 2**20
JOBS = [
    llama(1.5e8)._replace(host_bytes=64 * MIB),
    llama(4e8)._replace(host_bytes=600 * MIB, accumulate=2),
    llama(8e8)._replace(host_bytes=2400 * MIB),
]


def compare(job: Step, folder: Path) -> bool:
    engine = open_engine(job, folder)
    for _ in range(3):
        train_step(engine, job)
    before = counters()["disk_bytes"]
    seconds = statistics.median(train_step(engine, job)[0] for _ in range(5))
    traffic, stats = (counters()["disk_bytes"] - before) / 5, engine.stats()
    engine.module.config.save_pretrained(folder)
    engine.close()

    (folder / "job.json").write_text(json.dumps(make_config(job, folder)))
    command: list[str | Path] = [Path(sys.executable).with_name("overspill"), "plan", "--json"]
    command += [folder / "job.json", f"--model={folder}", f"--tokens={job.tokens}"]
    plan = json.loads(subprocess.check_output(command))
    tiers = "device", "host", "disk"
    ratios = {tier: plan[tier]["held_bytes"] / stats[tier]["held_bytes"] for tier in tiers}
    ratios["traffic"] = plan["step"]["disk_bytes"] / traffic
    time_ratio = plan["step"]["seconds"] / seconds
    cells = ", ".join(f"{name} {ratio - 1:+.1%}" for name, ratio in ratios.items())
    print(f"{plan['job']['parameters']:.2g} parameters: {cells}, time {time_ratio - 1:+.0%}")
    return all(abs(ratio - 1) <= 0.05 for ratio in ratios.values()) and abs(time_ratio - 1) <= 0.25


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder on the disk to measure")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as scratch:
        verdicts = [compare(job, Path(scratch)) for job in JOBS]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
