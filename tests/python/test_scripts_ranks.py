"""GatheredParameters and the safe_* accessors on two ranks. Each rank runs this file."""

import os
import subprocess
import sys
from pathlib import Path

import overspill
import torch
import torch.distributed as dist
from overspill import utils
from overspill.zero import GatheredParameters
from support import assert_same, config_for, loss_of, mlp, start


def one_rank_edits(model, value):
    layer = model[1]
    for modifier in (0, 1, None):
        value += 1
        with GatheredParameters(layer.parameters(), modifier_rank=modifier), torch.no_grad():
            if dist.get_rank() == (modifier or 0):
                layer.weight.copy_(torch.eye(200) * value)
                layer.bias.data = torch.full([200], 0.5)
            dist.barrier()
        assert_same(layer(torch.ones(200)), torch.full([200], value + 0.5))


def shards_tile_the_tensor(parameter):
    values = torch.arange(parameter.numel(), dtype=torch.float32)
    utils.safe_set_full_fp32_param(parameter, values)
    shards = [None, None]
    dist.all_gather_object(shards, utils.safe_get_local_fp32_param(parameter))
    assert_same(torch.cat(shards), values)
    utils.safe_set_local_fp32_param(parameter, -shards[dist.get_rank()])
    assert_same(parameter.detach().flatten().clone(), -values)
    utils.safe_set_local_grad(parameter, shards[dist.get_rank()])
    assert_same(utils.safe_get_full_grad(parameter).flatten(), values)
    assert_same(utils.safe_get_local_grad(parameter), shards[dist.get_rank()])


def run_rank(swap):
    overspill.init_distributed()
    for stage in (3, 1):
        config = config_for(swap, stage=stage, overspill={"timeout_s": 60})
        with overspill.zero.Init(config=config):
            model = mlp()
        one_rank_edits(model, 0)
        in_own_order = [*model.parameters()][:: -1 if dist.get_rank() else 1]
        with overspill.zero.GatheredParameters(in_own_order, modifier_rank=0):
            pass
        engine = start(model, config)
        one_rank_edits(model, 10)
        engine.backward(loss_of(engine, dist.get_rank()))
        # The second is so small that one rank's shard is empty.
        for parameter in model[0].parameters():
            shards_tile_the_tensor(parameter)
        engine.step()
        assert engine.was_step_applied()


def test_edits_and_shards_on_two_ranks(swap):
    from ranks_support import CPU_ONLY, LIMIT_S, launcher_command  # not on the ranks' own path

    command = [*launcher_command("torchrun", 2), __file__, swap]
    subprocess.run(command, env=os.environ | CPU_ONLY, check=True, timeout=LIMIT_S)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
