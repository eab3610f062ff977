"""`overspill plan` with a model, and `overspill info`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import config_for, start, train
from test_cli import assert_refused, run

SHAPE = {"hidden_size": 256, "num_hidden_layers": 12, "num_attention_heads": 4, "vocab_size": 1031}
FAMILIES = {
    "llama": transformers.LlamaConfig(**SHAPE, intermediate_size=700, num_key_value_heads=2),
    "mixtral": transformers.MixtralConfig(**SHAPE, intermediate_size=300, num_key_value_heads=4),
    "gpt2": transformers.GPT2Config(),
    "gemma": transformers.GemmaConfig(),
    "mistral": transformers.MistralConfig(),
    "qwen2": transformers.Qwen2Config(),
    "qwen3": transformers.Qwen3Config(),
}
ELSEWHERE = ["--gpu-memory", "80GB", "--ram", "512GB", "--cores", 64, "--disk-rate", "12GB"]


def saved(config, folder):
    path = folder / "job.json"
    path.write_text(json.dumps(config, default=str))
    return path


def report(*arguments):
    done = run(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_are_counted(tmp_path, family):
    FAMILIES[family].save_pretrained(tmp_path)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(FAMILIES[family]).num_parameters()
    config = saved(config_for(tmp_path, overspill={}), tmp_path)
    plan = report("plan", config, "--model", tmp_path, *ELSEWHERE)
    assert plan["job"]["parameters"] == pytest.approx(count, rel=0.005)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the figures are for the CPU as the device")
@pytest.mark.parametrize(
    ("budget", "passes", "decoupled"),
    [("4MiB", 1, True), ("40MiB", 1, True), ("40MiB", 1, False), ("30MiB", 3, True)],
)
def test_the_plan_is_what_a_run_measures(swap, tmp_path, budget, passes, decoupled):
    adam = {"type": "Adam", "params": {"weight_decay": 0.01, "adam_w_mode": decoupled}}
    settings = {"overspill": {"host_memory": budget}, "gradient_accumulation_steps": passes}
    settings["optimizer"] = adam
    config = config_for(swap, torch.bfloat16, **settings)
    FAMILIES["llama"].save_pretrained(tmp_path)
    plan = report("plan", saved(config, tmp_path), "--model", tmp_path, "--disk-rate", "1GB")
    assert not swap.exists()
    engine = start(transformers.LlamaForCausalLM(FAMILIES["llama"]), config)

    def moved_after(steps):
        train(engine, steps * passes)
        return engine.stats()["disk_read_bytes"] + engine.stats()["disk_written_bytes"]

    before = moved_after(3)
    assert plan["step"]["disk_bytes"] == pytest.approx((moved_after(10) - before) / 10, rel=0.05)
    for tier in ("device", "host", "disk"):
        held = engine.stats()[tier]["held_bytes"]
        assert plan[tier]["held_bytes"] == pytest.approx(held, rel=0.05)


def test_ranks_share_the_state_and_lora_has_almost_none(tmp_path):
    config = saved(config_for(tmp_path, torch.bfloat16, overspill={}), tmp_path)

    def state_bytes(*options):
        plan = report("plan", config, "--params", "70e9", *ELSEWHERE, *options)
        return sum(plan[tier]["state_bytes"] for tier in ("device", "host", "disk"))

    assert state_bytes() == pytest.approx(700e9, rel=0.01)
    assert state_bytes("--ranks", 16, "--nodes", 2) == pytest.approx(700e9 / 16, rel=0.01)
    assert state_bytes("--lora", 16) < 1e9


def test_a_job_that_does_not_fit_is_told_what_would(tmp_path):
    config = saved(config_for(tmp_path, torch.bfloat16, "cpu", "cpu", overspill={}), tmp_path)
    done = run("plan", config, "--params", "70e9", *ELSEWHERE)
    assert done.returncode == 2
    for words in ("of host memory", "both offloads on nvme", "LoRA", "2 such nodes"):
        assert words in done.stderr
    config = saved(config_for(tmp_path, overspill={}), tmp_path)
    done = run("plan", config, "--params", "70e9", *ELSEWHERE, "--disk-space", "100GB")
    assert "of disk on each node" in done.stderr
    done = run("plan", config, "--params", "70e9", *ELSEWHERE, "--tokens", 65536)
    assert "even with checkpoints" in done.stderr


def test_bad_models_are_refused(tmp_path):
    config = saved(config_for(tmp_path), tmp_path)
    assert_refused(run("plan", config, "--model", tmp_path / "none"), "--model takes")
    assert_refused(run("plan", config, "--ranks", 2), "either --model or --params")
    transformers.T5Config().save_pretrained(tmp_path)
    assert_refused(run("plan", config, "--model", tmp_path), "--params")
    (tmp_path / "config.json").write_text('{"n_embd": 8, "n_head": 1, "n_layer": 1e12}')
    assert_refused(run("plan", config, "--model", tmp_path), "past the limits")


def test_info_examines_a_folder_without_making_it(swap):
    found = report("info", swap)
    assert not swap.exists()
    assert found["disk"]["free_bytes"] > 0
    assert found["memory"]["available_bytes"] > 0
    assert ("cuda_advice" in found["accelerators"]) != torch.cuda.is_available()
    assert_refused(run("info", __file__), "not a folder")


@pytest.mark.skipif(" /dev/shm tmpfs" not in Path("/proc/mounts").read_text(), reason="no tmpfs")
def test_info_warns_of_tmpfs():
    assert "warning: /dev/shm is in RAM" in run("info", "/dev/shm/swap").stderr


@pytest.mark.skipif(" /dev/shm tmpfs" not in Path("/proc/mounts").read_text(), reason="no tmpfs")
def test_weights_on_another_drive_are_checked_against_that_drive(swap, tmp_path):
    config = config_for(swap, torch.bfloat16, overspill={})
    config["zero_optimization"]["offload_param"]["nvme_path"] = "/dev/shm/swap"
    too_many = max(shutil.disk_usage("/dev/shm").free, 10**8)
    done = run("plan", saved(config, tmp_path), "--params", too_many, "--lora", 1, "--tokens", 1)
    assert "of disk for its weights" in done.stderr
