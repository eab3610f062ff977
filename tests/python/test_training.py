"""The ways in which people write training loops."""

import copy
import logging

import overspill
import pytest
import torch
from overspill.utils import safe_get_full_grad, safe_get_full_optimizer_state
from support import (
    ADAM,
    PRECISIONS,
    Twins,
    assert_same,
    batch_for,
    config_for,
    flat,
    gpt2,
    llama,
    loss_of,
    masters_of,
    mlp,
    start,
    train,
    weights_of,
)
from torch import nn


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_torch_loop_with_a_passed_optimizer_and_scheduler(swap, kind, set_to_none):
    model = mlp()
    given = kind(model.parameters(), **ADAM)
    schedulers = [torch.optim.lr_scheduler.StepLR(given, 1, 0.5)]
    twins = Twins(model, config_for(swap), optimizer=given)
    optimizers = [twins.engine.optimizer, kind(twins.plain.parameters(), **ADAM)]
    schedulers.append(torch.optim.lr_scheduler.StepLR(optimizers[1], 1, 0.5))
    for step in range(3):
        for module, optimizer, scheduler in zip(twins, optimizers, schedulers, strict=True):
            loss_of(module, 99).backward()
            optimizer.zero_grad(set_to_none)
            loss_of(module, step).backward()
            optimizer.step()
            scheduler.step()
    twins.check()


def test_the_engine_steps_its_scheduler_once_a_batch(swap):
    engine = start(
        mlp(),
        config_for(swap, gradient_accumulation_steps=3),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    )
    train(engine, 7)
    assert (engine.global_steps, engine.get_lr()) == (2, [ADAM["lr"] / 4])


def test_freezing_and_unfreezing(swap):
    model = mlp()
    model[0].requires_grad_(False)
    twins = Twins(model, config_for(swap))
    twins.train()
    for frozen in (1, 2):
        for module in twins:
            module.requires_grad_(True)[frozen].requires_grad_(False)
        twins.train()


def test_a_group_added_later(swap):
    model = mlp()
    model[0].requires_grad_(False)
    twins = Twins(model, config_for(swap), model_parameters=model[1:].parameters())
    twins.train()
    for module in twins:
        module.requires_grad_(True)
    twins.engine.optimizer.add_param_group({"params": model[0].parameters()})
    twins.train()


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = mlp().bfloat16().requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(200, 4), nn.Linear(4, 200))

    def forward(self, x):
        return self.base(x) + self.adapter(x.float())


def test_fp32_adapters_on_a_frozen_bf16_base(swap):
    twins = Twins(Adapted(), config_for(swap, torch.bfloat16))
    twins.train()
    assert [p.dtype for p in twins.model.parameters()] == [torch.bfloat16] * 6 + [torch.float32] * 4
    tiers = [twins.engine.stats()[tier] for tier in ("device", "host", "disk")]
    assert sum(tier["state_bytes"] for tier in tiers) < tiers[-1]["weight_bytes"] / 4


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(swap, reentrant):
    twins = Twins(llama(), config_for(swap))
    twins.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    twins.train()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("build", [llama, gpt2])
def test_evaluation_and_generation_between_steps(swap, build, mode):
    twins = Twins(build(), config_for(swap))
    twins.train(1)
    twins.plain.load_state_dict(twins.model.state_dict())
    with mode():
        assert_same(*map(loss_of, twins))
        assert_same(*(model.generate(batch_for(model), max_new_tokens=4) for model in twins))
    twins.train(1)


def test_a_graph_from_before_the_step_is_refused(swap):
    engine = start(mlp(), config_for(swap))
    stale = loss_of(engine)
    train(engine)
    with pytest.raises(RuntimeError, match="modified"):
        stale.backward()


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_non_finite_step_is_skipped(swap, caplog, dtype, poison):
    engine, clean = (start(mlp(), config_for(swap, dtype)) for _ in range(2))
    train(engine)
    engine.backward(loss_of(engine) * poison)
    engine.step()
    assert (engine.was_step_applied(), engine.skipped_steps) == (False, 1)
    assert [(r.levelno, "skipped" in r.message) for r in caplog.records] == [
        (logging.WARNING, True)
    ]
    engine.micro_steps -= 1  # so that both see the same batches
    train(engine)
    train(clean, 2)
    assert_same(masters_of(engine), masters_of(clean))


def test_the_fp16_scale_falls_and_rises(swap):
    fp16 = {"enabled": True, "initial_scale_power": 28, "hysteresis": 1, "loss_scale_window": 2}
    engine = start(mlp(), config_for(swap, fp16=fp16))
    before = masters_of(engine)
    while engine.skipped_steps == engine.global_steps:
        assert_same(masters_of(engine), before)
        assert engine.optimizer.loss_scale == 2.0 ** (28 - engine.skipped_steps)
        train(engine)
    assert engine.skipped_steps > 0
    scale = engine.optimizer.loss_scale
    for _ in range(2):
        engine.backward(loss_of(engine) / 64)
        engine.step()
    assert engine.optimizer.loss_scale == 2 * scale


def test_gradients_and_moments_are_read_without_the_loss_scale(swap):
    engine = start(mlp(), config_for(swap, torch.float16))
    plain = copy.deepcopy(engine.module).float()
    engine.backward(loss_of(engine))
    loss_of(plain).backward()
    gradients = flat(map(safe_get_full_grad, engine.parameters()))
    expected = flat(p.grad for p in plain.parameters())
    assert gradients.dist(expected) < expected.norm() / 100
    engine.step()
    moments = flat(safe_get_full_optimizer_state(p, "exp_avg") for p in engine.parameters())
    torch.testing.assert_close(moments, gradients / 10, rtol=1e-5, atol=0)


def test_a_bare_backward_is_refused_where_the_loss_needs_scaling(swap):
    engine = start(mlp(), config_for(swap, torch.float16))
    loss_of(engine).backward()
    with pytest.raises(overspill.InputError, match=r"engine\.backward\(loss\)"):
        engine.step()


def test_initialising_again_moves_the_model_to_the_new_engine(swap):
    first = start(mlp(), config_for(swap))
    train(first)
    before = weights_of(first)
    second = start(first.module, config_for(swap))
    assert_same(weights_of(second), before)
    train(second)
    assert not weights_of(second).equal(before)
    with pytest.raises(overspill.InputError, match="latest engine"):
        train(first)
