"""Checkpoints that released versions wrote. They are never rewritten."""

from pathlib import Path

import pytest
import torch
from overspill.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import load_file
from support import assert_same, config_for, start, train
from torch import nn

SCHEDULE = {"type": "WarmupLR", "params": {"warmup_max_lr": 2e-3, "warmup_num_steps": 9}}


def fixture_engine(swap):
    """Version 1 is three steps of this on two ranks."""
    model = nn.Sequential(nn.Linear(20, 20), nn.BatchNorm1d(20), nn.Linear(20, 20))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return start(model, config_for(swap, torch.bfloat16, scheduler=SCHEDULE))


@pytest.mark.parametrize("version", [1])
def test_it_loads_whole(swap, version):
    folder = Path(__file__).parent / "checkpoints" / f"version-{version}"
    shards = [load_file(file) for file in sorted(folder.glob("*/*.safetensors"))]

    def stored(name):
        return torch.cat([shard[name].flatten() for shard in shards if name in shard]).float()

    engine = fixture_engine(swap)
    _, client_state = engine.load_checkpoint(folder)
    assert client_state == {"epoch": 7, "place": (1, "é")}
    assert (engine.global_steps, engine.lr_scheduler.last_batch_iteration) == (3, 2)
    assert engine.module[1].num_batches_tracked == 3
    assert_same(engine.module[1].running_var, shards[0]["buffers/1.running_var"])
    for name, parameter in engine.module.named_parameters():
        assert_same(safe_get_full_fp32_param(parameter).flatten(), stored(f"weights/{name}"))
        for moment in ("exp_avg", "exp_avg_sq") if parameter.requires_grad else ():
            found = safe_get_full_optimizer_state(parameter, moment).flatten()
            assert_same(found, stored(f"{moment}/{name}"))
    train(engine)
    assert engine.was_step_applied()
