"""The manual's links lead somewhere, and its snippets and commands run."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from support import mlp, start, train
from test_cli import COMMAND

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page, start):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(start)]


@pytest.fixture
def clone(swap, monkeypatch):
    """A working folder with the examples in it."""
    shutil.copytree(ROOT / "examples", swap.parent / "examples")
    monkeypatch.chdir(swap.parent)
    return swap.parent


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_plan_and_info(clone):
    found = [
        words for page in PAGES for words in commands(page, ("overspill plan", "overspill info"))
    ]
    assert len(found) >= 3
    for words in found:
        subprocess.run([COMMAND, *words[1:]], check=True, capture_output=True)


def test_configs(clone):
    found = [text for page in PAGES for text in blocks(page, "jsonc?")]
    assert len(found) >= 5
    for text in found:
        Path("config.json").write_text(text if text.startswith("{") else f"{{{text}}}")
        done = subprocess.run([COMMAND, "plan", "config.json"], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), text


def test_python_and_checkpoints(clone):
    names = {}
    for text in blocks("docs/python.md", "python") + blocks("docs/checkpoints.md", "python"):
        exec(text, names)
    assert names["client_state"] == {"epoch": 3}
    for words in commands("docs/checkpoints.md", "overspill"):
        subprocess.run([COMMAND, *words[1:]], check=True, capture_output=True)
    assert list(clone.glob("model/*.safetensors"))


def test_watching(clone, caplog):
    Path("config.json").write_text(blocks("docs/watching.md", "json")[0])
    model = mlp()
    train(start(model, "config.json", optimizer=torch.optim.AdamW(model.parameters())), 10)
    assert " FLOP in " in caplog.text
    assert "step 10 took" in caplog.text
    assert list(clone.glob("runs/first/events*"))
    assert Path("trace.json").stat().st_size > 0


def test_trainer_examples(clone):
    try:
        huggingface_hub.hf_hub_download("openai-community/gpt2", "config.json")
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    (full,) = commands("docs/hugging-face.md", "python")
    lora = ["examples/trainer_lora.py", *full[4:]]
    short = ["--max_steps=1", "--per_device_train_batch_size=1", "--save_strategy=no"]
    for words in (full[1:], lora):
        done = subprocess.run([sys.executable, *words, *short], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "in place of DeepSpeed" in done.stderr
    saved = {file.name for file in clone.glob("tuned/*.safetensors")}
    assert saved == {"model.safetensors", "adapter_model.safetensors"}
