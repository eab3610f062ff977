import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

DEMO = Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"


def test_a_few_steps_from_disk_lower_the_loss(swap):
    try:
        huggingface_hub.hf_hub_download("openai-community/gpt2", "config.json")
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    command = [sys.executable, DEMO, "--steps", "3", "--nvme-path", swap, "--prompt", "A name"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"held-out loss (\S+)", done.stdout))
    assert after < before
    assert done.stdout.count("> A name") == 2
    assert "3/3" in done.stderr

    def row(tier):
        sizes = re.search(rf"^  {tier} (.*)", done.stdout, re.M)[1]
        return [int(size.replace(",", "")) for size in sizes.split()]

    assert row("host")[-1] < sum(row("disk")[:3]) / 4
