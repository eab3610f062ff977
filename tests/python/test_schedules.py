"""The schedules, against figures worked out from DeepSpeed's definitions."""

import json
from math import log

import overspill
import pytest
import torch
from overspill import InputError, UnsupportedError
from overspill.runtime import lr_schedules
from support import ADAM, Twins, config_for, mlp

LINEAR = {"warmup_num_steps": 4, "warmup_type": "linear"}
BOUNDS = {"warmup_min_lr": 1, "warmup_max_lr": 5}
# The rate of each update, where the optimizer's own is 8.
RATES = [
    ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 4, 8 * log(3) / log(4), 8, 8, 8]),
    ("WarmupLR", {"warmup_num_steps": 0}, [0, 0, 8, 8]),
    ("WarmupLR", {**LINEAR, **BOUNDS}, [1, 1, 2, 3, 4, 5, 5]),
    ("WarmupLR", {**LINEAR, "last_batch_iteration": 2}, [4, 6, 8]),
    ("WarmupDecayLR", {**LINEAR, **BOUNDS, "total_num_steps": 6}, [1, 1, 2, 3, 4, 5, 3, 1, 1]),
    ("WarmupDecayLR", {"warmup_num_steps": 2, "total_num_steps": 4}, [0, 0, 1e-3, 1e-3, 5e-4, 0]),
    (
        "WarmupCosineLR",
        {**LINEAR, "total_num_steps": 7, "warmup_min_ratio": 0.5, "cos_min_ratio": 0.25},
        [0, 4, 5, 6, 7, 6.5, 3.5, 2, 2],
    ),
    ("WarmupCosineLR", {"warmup_num_steps": 2, "total_num_steps": 4}, [0, 0, 8, 4.0004, 8e-4]),
]


def rates_of(scheduler, count):
    for _ in range(count):
        yield scheduler.optimizer.param_groups[0]["lr"]
        scheduler.step()


def optimizer():
    return torch.optim.SGD(mlp(2).parameters(), lr=8)


@pytest.mark.parametrize(("name", "params", "expected"), RATES)
def test_rates_in_code_in_a_config_and_after_a_reload(name, params, expected):
    scheduler = getattr(lr_schedules, name)(optimizer(), **params)
    assert [*rates_of(scheduler, 2)] == pytest.approx(expected[:2], rel=1e-12)
    config = {
        "optimizer": {"type": "Adam", "params": {"lr": 8}},
        "scheduler": {"type": name.lower(), "params": {k: str(v) for k, v in params.items()}},
    }
    configured = overspill.initialize(model=mlp(2), config=config)[3]
    assert [*rates_of(configured, len(expected))] == pytest.approx(expected, rel=1e-12)
    configured.load_state_dict(json.loads(json.dumps(scheduler.state_dict())))
    assert configured.get_last_lr() == pytest.approx([expected[2]], rel=1e-12)
    assert [*rates_of(configured, len(expected) - 2)] == pytest.approx(expected[2:], rel=1e-12)


def test_the_engine_trains_at_the_scheduled_rates(swap):
    twins = Twins(mlp(), config_for(swap, scheduler={"type": "WarmupLR", "params": LINEAR}))
    for quarters in (0, 0, 1, 2, 3, 4, 4):
        twins.adam.param_groups[0]["lr"] = ADAM["lr"] * quarters / 4
        twins.train(1)


def test_rates_may_be_listed_by_group(swap):
    params = {**LINEAR, "warmup_max_lr": [4, "8"], "last_batch_iteration": 1, "_note": "mine"}
    config = config_for(swap, scheduler={"type": "WarmupLR", "params": params})
    model = mlp(2, depth=2)
    with pytest.raises(InputError, match="lists 2 rates, but the optimizer has 1"):
        overspill.initialize(model=model, config=config)
    groups = [{"params": layer.parameters()} for layer in model]
    engine = overspill.initialize(model=model, config=config, model_parameters=groups)[0]
    assert engine.get_lr() == [1, 2]


def test_a_scheduler_in_code_wins(swap):
    config = config_for(swap, scheduler={"type": "WarmupLR"})
    constant = torch.optim.lr_scheduler.ConstantLR
    engine = overspill.initialize(model=mlp(2), config=config, lr_scheduler=constant)[0]
    assert engine.get_lr() == pytest.approx([ADAM["lr"] / 3])


def test_other_schedules_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="OneCycle"):
        from overspill.runtime.lr_schedules import OneCycle  # noqa: F401
