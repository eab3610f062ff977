import argparse
import collections
import json
import logging
import random
import resource
import shutil
from pathlib import Path

import numpy
import overspill
import pytest
import torch
from overspill import InputError, StorageError, UnsupportedError
from overspill.utils import safe_get_full_optimizer_state
from safetensors.torch import load_file
from support import (
    ADAM,
    assert_same,
    config_for,
    flat,
    gpt2,
    llama,
    masters_of,
    mlp,
    spawn,
    start,
    train,
    weights_of,
)
from torch import nn

SCHEDULE = {"type": "WarmupLR", "params": {"warmup_max_lr": 2e-3, "warmup_num_steps": 9}}


@pytest.fixture
def folder(swap):
    return swap.parent / "checkpoints"


def normed(width=40):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, 500), nn.BatchNorm1d(500), nn.Linear(500, width))


def state_of(engine):
    parameters = list(engine.module.parameters())
    moments = [
        safe_get_full_optimizer_state(p, key)
        for p in parameters
        for key in ("exp_avg", "exp_avg_sq")
    ]
    tensors = [weights_of(engine.module), masters_of(engine.module), flat(moments)]
    counters = engine.global_steps, engine.global_samples, engine.micro_steps, engine.get_lr()
    return tensors, [b.clone() for b in engine.module.buffers()], counters


def shard_of(folder):
    (path,) = folder.glob("*/*.safetensors")
    return path


def test_a_new_process_resumes_with_the_bits_of_an_unbroken_run(swap, folder):
    settings = {
        "scheduler": SCHEDULE,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1,
        "fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 2},
    }
    script = f"""
engine = start(gpt2(), config_for(swap, **{settings!r}))
train(engine, 16)
engine.save_checkpoint({str(folder)!r})
"""
    with spawn(swap, script) as child:
        assert child.wait() == 0
    config = config_for(swap, weights="cpu", state="none", overspill={}, **settings)
    unbroken, resumed = start(gpt2(), config), start(gpt2(), config)
    train(unbroken, 28)
    assert resumed.load_checkpoint(folder) == (str(folder / "global_step8"), {})
    train(resumed, 12)
    assert 0 < resumed.skipped_steps == unbroken.skipped_steps < 8
    assert resumed.optimizer.loss_scale == unbroken.optimizer.loss_scale
    assert_same(state_of(resumed), state_of(unbroken))


def test_buffers_and_a_torch_scheduler_resume(swap, folder):
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4], 0.5)

    first, second = (start(normed(), config_for(swap), lr_scheduler=scheduler) for _ in range(2))
    train(first, 3)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    train(first, 3)
    train(second, 3)
    assert second.get_lr() == [ADAM["lr"] / 4]
    assert_same(state_of(second), state_of(first))


def test_safetensors_reads_what_plain_adamw_holds(swap, folder):
    plain, engine = mlp(), start(mlp(), config_for(swap))
    adam = torch.optim.AdamW(plain.parameters(), **ADAM)
    for model in (plain, engine):
        model(torch.ones(200, device=next(model.parameters()).device)).sum().backward()
    adam.step()
    engine.step()
    engine.save_checkpoint(folder)
    saved = load_file(shard_of(folder))
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(saved[f"weights/{name}"], parameter.detach())
        for moment in ("exp_avg", "exp_avg_sq"):
            torch.testing.assert_close(saved[f"{moment}/{name}"], adam.state[parameter][moment])


def test_client_state_keeps_its_types(swap, folder):
    engine = start(mlp(), config_for(swap))
    plain = {
        'quote " \\ \n é \udcff': [None, True, 2**80, 0.1, float("inf"), b"\0\xff"],
        3: {"tensor": 0, (1, 2): {4}},
        "python_rng": random.getstate(),
        "counts": collections.Counter(a=2),
        "args": argparse.Namespace(out=Path("a b"), dtype=torch.half, device=torch.device("cpu")),
        "shape": torch.Size([2, 3]),
        "loss": numpy.float32(0.3),
    }
    tensors = [torch.get_rng_state(), torch.ones(2, 3).t(), torch.tensor(True), torch.ones(0)]
    arrays = numpy.random.get_state()
    engine.save_checkpoint(folder, client_state={"plain": plain, "t": tensors, "a": arrays})
    _, loaded = engine.load_checkpoint(folder)
    assert repr(loaded["plain"]) == repr(plain)
    assert_same(loaded["t"], tensors)
    numpy.testing.assert_equal(loaded["a"], arrays)
    with pytest.raises(InputError, match=r"client_state\['f'\]\[0\] is a function"):
        engine.save_checkpoint(folder, client_state={"f": [lambda: 0]})


def test_tags_and_latest(swap, folder, caplog):
    engine = start(mlp(), config_for(swap))
    with caplog.at_level(logging.WARNING):
        assert engine.load_checkpoint(folder) == (None, None)
    assert "no `latest`" in caplog.text
    engine.save_checkpoint(folder, 1, {"n": 1})
    engine.save_checkpoint(folder, "best é", {"n": 2}, save_latest=False)
    (folder / "1" / "notes.txt").write_text("mine")
    engine.save_checkpoint(folder, 1, {"n": 3})
    assert sorted(p.name for p in folder.iterdir()) == ["1", "best é", "latest"]
    assert sorted(p.suffix for p in (folder / "1").iterdir()) == [".json", ".safetensors", ".txt"]
    assert (folder / "latest").read_text() == "1"
    assert engine.load_checkpoint(folder)[1] == {"n": 3}
    assert engine.load_checkpoint(folder / "best é")[1] == {"n": 2}
    (folder / "latest").write_bytes("\ufeffbest é\r\n".encode())
    assert engine.load_checkpoint(folder)[1] == {"n": 2}
    for tag in ("", "../up", ".saving", "latest"):
        with pytest.raises(InputError, match="cannot be a tag"):
            engine.save_checkpoint(folder, tag)


def test_frozen_parameters_can_be_left_out(swap, folder):
    def adapted():
        model = mlp()
        model[:2].requires_grad_(False)
        return start(model, config_for(swap))

    first, second = adapted(), adapted()
    train(first, 2)
    first.save_checkpoint(folder, exclude_frozen_parameters=True)
    assert shard_of(folder).stat().st_size < 1.1 * 12 * 200 * 201
    second.load_checkpoint(folder)
    assert_same(state_of(second), state_of(first))


@pytest.mark.parametrize("option", ["load_module_only", "load_optimizer_states"])
def test_weights_load_into_another_precision_without_the_optimizer(swap, folder, option):
    first, second = (
        start(llama(), config_for(swap, torch.bfloat16)),
        start(llama(), config_for(swap)),
    )
    train(first, 2)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder, **{option: option == "load_module_only"})
    assert_same(weights_of(second.module), masters_of(first.module))
    assert not state_of(second)[0][2].any()
    assert second.global_steps == (0 if option == "load_module_only" else 2)


def test_state_loads_across_formats(swap, folder):
    compact = config_for(swap, torch.bfloat16, overspill={"state": "int8"})
    exact, first, second = (
        start(mlp(), c) for c in (config_for(swap, torch.bfloat16), compact, compact)
    )
    train(first, 3)
    first.save_checkpoint(folder)
    exact.load_checkpoint(folder)
    assert_same(state_of(exact), state_of(first))
    train(exact, 3)
    exact.save_checkpoint(folder)
    second.load_checkpoint(folder)
    for found, expected in zip(state_of(second)[0], state_of(exact)[0], strict=True):
        assert (found - expected).float().norm() < 0.03 * expected.float().norm()


def test_a_lenient_load_takes_the_tensors_that_match(swap, folder):
    first, second = start(mlp(depth=2), config_for(swap)), start(mlp(depth=3), config_for(swap))
    train(first)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder, load_module_strict=False)
    assert_same(weights_of(second.module[:2]), weights_of(first.module))
    assert_same(weights_of(second.module[2]), weights_of(mlp()[2]))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


def edit_manifest(tag, old, new):
    text = (tag / "manifest.json").read_text()
    assert old in text
    (tag / "manifest.json").write_text(text.replace(old, new, 1))


def as_deepspeed(tag):
    shutil.rmtree(tag)
    tag.mkdir()
    (tag / "zero_pp_rank_0_mp_rank_00_model_states.pt").touch()


DAMAGE = {
    r"safetensors is truncated": lambda tag, shard: shard.write_bytes(shard.read_bytes()[:-1]),
    r"safetensors is missing": lambda tag, shard: shard.unlink(),
    r"safetensors is altered.*header": lambda tag, shard: flip(shard, 20),
    r"safetensors is altered.*exp_avg_sq/2.bias": lambda tag, shard: flip(shard, -4096),
    r"has no manifest.json": lambda tag, shard: (tag / "manifest.json").unlink(),
    r"manifest.json is truncated": lambda tag, shard: edit_manifest(tag, "]\n}", ""),
    r"manifest.json is altered": lambda tag, shard: edit_manifest(
        tag, 'updates":\t1', 'updates":\t3'
    ),
    r"manifest.json has format version 2": lambda tag, shard: edit_manifest(tag, ":\t1", ":\t2"),
    r"manifest.json is over the limit": lambda tag, shard: (
        (tag / "manifest.json").open("r+").truncate(2**40)
    ),
    r"nested over": lambda tag, shard: (tag / "manifest.json").write_text("[" * 10**6),
    r"written by DeepSpeed.*zero_to_fp32.py": lambda tag, shard: as_deepspeed(tag),
    r"latest names the checkpoint global_step1": lambda tag, shard: shutil.rmtree(tag),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(swap, folder, cause):
    engine, untouched = (start(normed(), config_for(swap)) for _ in range(2))
    train(engine)
    engine.save_checkpoint(folder)
    DAMAGE[cause](folder / "global_step1", shard_of(folder))
    train(engine)
    with pytest.raises((StorageError, InputError), match=cause) as caught:
        engine.load_checkpoint(folder)
    assert str(folder) in str(caught.value)
    train(engine)
    train(untouched, 3)
    assert_same(state_of(engine), state_of(untouched))


def with_buffer(model):
    model.register_buffer("count", torch.zeros(1))
    return model


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: mlp(depth=4), "lacks 3.weight"),
        (lambda: mlp(depth=2), "has 2.weight"),
        (lambda: mlp(width=100), r"0.weight is \[200, 200\] there, and \[100, 100\] here"),
        (lambda: with_buffer(mlp()), "lacks count"),
    ],
)
def test_another_model_is_refused(swap, folder, other, cause):
    first, second = start(mlp(), config_for(swap)), start(other(), config_for(swap))
    train(first)
    first.save_checkpoint(folder)
    with pytest.raises(InputError, match=f"another model.*{cause}"):
        second.load_checkpoint(folder)
    assert_same(weights_of(second.module), weights_of(other()))


def test_another_schedule_and_a_custom_loader_are_refused(swap, folder):
    start(mlp(), config_for(swap, scheduler=SCHEDULE)).save_checkpoint(folder)
    engine = start(mlp(), config_for(swap), lr_scheduler=torch.optim.lr_scheduler.ConstantLR)
    with pytest.raises(InputError, match=r"WarmupLR.*load_lr_scheduler_states=False"):
        engine.load_checkpoint(folder)
    assert engine.load_checkpoint(folder, load_lr_scheduler_states=False)[0]
    with pytest.raises(UnsupportedError, match="custom_load_fn"):
        engine.load_checkpoint(folder, custom_load_fn=print)


def test_a_save_without_room_leaves_the_old_checkpoint_and_a_working_engine(swap, folder):
    engine = start(mlp(), config_for(swap, weights="cpu", state="cpu", overspill={}))
    engine.save_checkpoint(folder, "only")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    train(engine)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(StorageError, match="needs a file of"):
            engine.save_checkpoint(folder, "only")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
    train(engine)
    engine.save_checkpoint(folder, "only")
    assert json.loads((folder / "only" / "manifest.json").read_text())["applied_steps"] == 2


def test_a_save_that_would_lose_optimizer_state_is_refused(swap, folder):
    engine = start(mlp(), config_for(swap))
    with overspill.zero.GatheredParameters(engine.parameters()):
        with pytest.raises(InputError, match=r"inside zero\.GatheredParameters"):
            engine.save_checkpoint(folder)
    engine.module[2] = nn.Linear(200, 200)
    with pytest.raises(InputError, match=r"2\.weight is not this engine's"):
        engine.save_checkpoint(folder)
    assert not folder.exists()


def test_groups_in_another_order_are_refused(swap, folder):
    def grouped(order):
        model = mlp()
        groups = [{"params": [p for p in model.parameters() if p.dim() == d]} for d in order]
        return start(model, config_for(swap), model_parameters=groups)

    grouped([1, 2]).save_checkpoint(folder)
    with pytest.raises(InputError, match=r"0\.weight in parameter group 1"):
        grouped([2, 1]).load_checkpoint(folder)


def test_a_scheduler_that_cannot_take_its_state_refuses_the_whole_load(swap, folder):
    def scheduled(parts):
        def make(adam):
            each = [torch.optim.lr_scheduler.ConstantLR(adam) for _ in range(parts)]
            return torch.optim.lr_scheduler.SequentialLR(adam, each, [*range(2, parts + 1)])

        return start(mlp(), config_for(swap), lr_scheduler=make)

    first, second = scheduled(3), scheduled(2)
    train(first)
    first.save_checkpoint(folder)
    before = state_of(second)
    with pytest.raises(InputError, match="cannot take its state"):
        second.load_checkpoint(folder)
    assert_same(state_of(second), before)


class Remembering(nn.Linear):
    def __init__(self, seen):
        super().__init__(4, 4)
        self.seen = torch.arange(seen)
        self.register_buffer("places", torch.arange(4).expand(2, -1))

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, seen):
        self.seen = seen


def test_extra_state_may_grow_and_buffers_may_be_expanded(swap, folder):
    start(Remembering(5), config_for(swap)).save_checkpoint(folder)
    engine = start(Remembering(1), config_for(swap))
    engine.load_checkpoint(folder)
    assert engine.module.seen.tolist() == [*range(5)]
