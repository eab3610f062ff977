import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, config_for, gpt2, masters_of, mlp, start, train, weights_of
from torch import nn
from transformers import AutoModelForCausalLM


def run(*arguments):
    command = [Path(sys.executable).with_name("overspill"), "checkpoint", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def gathering(config):
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return config


@pytest.fixture
def trained(swap):
    engine = start(gpt2(), gathering(config_for(swap, torch.bfloat16)))
    train(engine, 2)
    engine.save_checkpoint(swap.parent / "saved")
    return engine, swap.parent / "saved", swap.parent / "exported"


def test_each_export_replaces_the_last_and_loads_from_pretrained(trained):
    engine, saved, out = trained
    weights, masters = weights_of(engine.module), masters_of(engine.module)
    for options, expected, files in [
        ([], weights, 1),
        (["--dtype", "fp32", "--shard-size", "400KB"], masters, 3),
        (["--dtype", "fp16", "--shard-size", "400KB"], masters.half(), 2),
        (["--dtype", "fp32"], masters, 1),
    ]:
        assert run("export", saved, out, *options).returncode == 0
        model = AutoModelForCausalLM.from_pretrained(out)
        assert_same(weights_of(model), expected)
        assert model.lm_head.weight is model.transformer.wte.weight
        assert len(list(out.iterdir())) == 1 + files + (files > 1)


def test_inspect_and_verify(trained):
    engine, saved, out = trained
    report = json.loads(run("inspect", saved, "--json").stdout)
    assert report["checkpoint"]["parameters"] == weights_of(engine.module).numel()
    assert report["checkpoint"]["applied_steps"] == 2
    assert report["tensors"]["lm_head.weight"] == "tied to transformer.wte.weight"
    assert run("verify", saved, "--tag", "global_step2").returncode == 0
    (shard,) = saved.glob("*/*.safetensors")
    with shard.open("r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    for refused in (run("verify", saved), run("export", saved, out)):
        assert refused.returncode == 2
        assert f"{shard} is altered" in refused.stderr
    assert not list(out.iterdir())
    assert run("verify", saved / "absent").returncode == run("export", saved).returncode == 2


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_save_16bit_model(trained, name):
    engine, _, out = trained
    assert engine.save_16bit_model(out, name)
    assert [path.name for path in out.iterdir()] == [name]
    engine.module.config.save_pretrained(out)
    assert_same(weights_of(AutoModelForCausalLM.from_pretrained(out)), weights_of(engine.module))


def test_the_consolidated_state_keeps_values_and_ties(trained):
    engine = trained[0]
    state = engine._zero3_consolidated_16bit_state_dict()
    assert state["lm_head.weight"] is state["transformer.wte.weight"]
    assert_same(state, engine.module_state_dict())


def test_stage_3_writes_nothing_without_the_gather_key(swap, caplog):
    assert not start(mlp(), config_for(swap)).save_16bit_model(swap.parent / "out")
    assert "stage3_gather_16bit_weights_on_model_save" in caplog.text
    assert not (swap.parent / "out").exists()


def test_other_dtypes_and_buffers_keep_their_types(swap):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.codes = nn.Parameter(torch.arange(-7, 8, dtype=torch.int16).view(3, 5), False)
    model.register_buffer("mask", torch.tensor([True, False, True]))
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    start(model, config_for(swap)).save_checkpoint(swap.parent / "saved")
    assert run("export", swap.parent / "saved", swap.parent).returncode == 0
    assert_same(load_file(swap.parent / "model.safetensors"), expected)
