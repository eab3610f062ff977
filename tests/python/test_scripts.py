"""What DeepSpeed scripts call on the engine and around it."""

import json
import logging
import re
from pathlib import Path

import overspill
import pytest
import safetensors.torch
import torch
from overspill import InputError, utils
from overspill.ops.adam import DeepSpeedCPUAdam, FusedAdam
from overspill.zero import GatheredParameters
from support import (
    ADAM,
    DEVICE,
    Twins,
    assert_same,
    batch_for,
    config_for,
    drawn_on_device,
    loss_of,
    mlp,
    start,
    train,
    weights_of,
    with_least_device_memory,
)
from torch.utils.data import DistributedSampler


def test_the_manuals_snippets_run(swap, monkeypatch):
    monkeypatch.chdir(swap.parent)
    manual, names = (Path(__file__).parents[2] / "docs" / "python.md").read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.S)), names)
    assert names["engine"].global_steps == 8
    assert not names["model"][0].weight.any()
    assert names["adam"].state[names["layer"].bias]["step"] == 1


def test_the_config_is_a_dict_of_plain_values(swap, tmp_path):
    (tmp_path / "ds.json").write_text("""{ // mine
        "steps_per_print": Infinity, "gradient_clipping": "0.30000000000000004", "mine": ["é"],
        "zero_optimization": {"stage": "3", "stage3_gather_16bit_weights_on_model_save": "True"},
        "optimizer": {"type": "adamw", "params": {"betas": ["0.5", 0.75]}},}""")
    engine = start(mlp(), tmp_path / "ds.json")
    assert engine.config == {
        "steps_per_print": float("inf"),
        "gradient_clipping": 0.1 + 0.2,
        "mine": ["é"],
        "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
        "optimizer": {"type": "AdamW", "params": {"betas": [0.5, 0.75]}},
    }
    assert engine.steps_per_print() is None
    assert engine.get_mom() == [(0.5, 0.75)]
    assert engine.zero_gather_16bit_weights_on_model_save()


def test_progress_is_logged(swap, caplog):
    engine = start(mlp(), config_for(swap, steps_per_print=2))
    with caplog.at_level(logging.INFO, "overspill"):
        train(engine, 5)
    assert [line[:6] for line in caplog.messages] == ["step 2", "step 4"]


def test_a_model_is_built_before_the_trainer_fills_in_the_config(swap):
    schedule = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}
    config = config_for(swap, scheduler=schedule, gradient_clipping="auto")
    with overspill.zero.Init(config_dict_or_path=config):
        model = mlp()
    with pytest.raises(InputError, match=r"Trainer.*gradient_clipping, .*total_num_steps"):
        start(model, config)
    assert_same(weights_of(start(model, config_for(swap))), weights_of(drawn_on_device(mlp)))


def test_zero_init_needs_no_config(swap):
    with overspill.zero.Init(remote_device="cpu"):
        model = mlp()
    assert "paged" in repr(model[0].bias)
    assert_same(weights_of(start(model, config_for(swap))), weights_of(drawn_on_device(mlp)))


def accumulate(twins, backward, count):
    """Also checks the norm, since Adam hardly notices the scale of its gradients."""
    for seed in range(count):
        with twins.engine.no_sync():
            backward(loss_of(twins.engine, seed))
        (loss_of(twins.plain, seed) / count).backward()
        twins.engine.step()
        assert twins.engine.was_step_applied() == (seed == count - 1)
    norm = torch.nn.utils.get_total_norm([p.grad for p in twins.plain.parameters()])
    assert twins.engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-4)
    twins.adam.step()
    twins.adam.zero_grad()
    twins.check()


def test_every_kind_of_backward_averages_the_micro_batches(swap):
    twins = Twins(mlp(), config_for(swap, gradient_accumulation_steps=3))
    accumulate(twins, torch.Tensor.backward, 3)
    accumulate(twins, twins.engine.backward, 3)
    accumulate(twins, lambda loss: twins.engine.scale(loss).backward(), 3)


def test_the_batch_size_can_change(swap):
    twins = Twins(mlp(), config_for(swap, train_micro_batch_size_per_gpu=4))
    engine = twins.engine
    accumulate(twins, engine.backward, 1)
    engine.set_train_batch_size(12)
    accumulate(twins, engine.backward, 3)
    engine.set_train_micro_batch_size(2)
    assert (engine.train_batch_size(), engine.global_samples) == (6, 16)
    with pytest.raises(InputError, match="multiple"):
        engine.set_train_batch_size(7)


def test_loaders_give_deepspeeds_order(swap):
    config, data = config_for(swap, train_batch_size=4), range(10)
    engine, _, loader, _ = overspill.initialize(
        model=mlp(), config=config, training_data=data, collate_fn=tuple
    )
    assert sum(loader, ()) == tuple(DistributedSampler(data, 1, 0))
    assert engine.training_dataloader is loader
    in_order = utils.RepeatingLoader(engine.deepspeed_io(range(5), 3, route="eval"))
    assert [next(in_order) for _ in range(3)] == [(0, 1, 2), (3, 4), (0, 1, 2)]


@pytest.mark.parametrize("kind", [DeepSpeedCPUAdam, FusedAdam])
def test_our_optimizers_give_the_engine_their_settings(swap, kind):
    model = mlp()
    Twins(
        model, config_for(swap, optimizer=None), optimizer=kind(model.parameters(), **ADAM)
    ).train()


@pytest.mark.filterwarnings("error")
def test_accelerates_swap_of_the_optimizer_keeps_the_scheduler(swap):
    model = mlp()
    original = torch.optim.Adam(model.parameters(), **ADAM)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(original, 0.5)
    swapped = DeepSpeedCPUAdam(original.param_groups, lr=1, adamw_mode=False)
    twins = Twins(model, config_for(swap), optimizer=swapped, lr_scheduler=scheduler)
    twins.adam = torch.optim.Adam(twins.plain.parameters(), **ADAM)
    for _ in range(3):
        twins.train(1)
        twins.adam.param_groups[0]["lr"] /= 2


def test_inference_needs_no_optimizer(swap):
    # Trainer leaves the scheduler in the config when it takes the optimizer out.
    config = config_for(swap, optimizer=None, scheduler={"type": "WarmupLR"})
    config = with_least_device_memory(mlp(400), config)
    engine, optimizer, _, scheduler = overspill.initialize(model=mlp(400), config=config)
    assert optimizer is None
    assert scheduler is None
    with torch.inference_mode():
        assert_same(engine(batch_for(engine)), mlp(400).to(engine.device)(batch_for(engine)))
    stats = engine.stats()
    assert stats["disk_read_bytes"] > 0
    assert stats["disk"]["state_bytes"] == 0


@pytest.mark.parametrize("modifier_rank", [None, 0])
def test_gathered_parameters_have_memory_and_keep_edits(swap, modifier_rank):
    twins = Twins(mlp(), config_for(swap))
    twins.train(1)
    for model in twins:
        with GatheredParameters(model.parameters(), modifier_rank), torch.no_grad():
            torch.from_dlpack(model[0].weight.data)[3] = 0.25
            model[0].weight[4].mul_(2)
            model[1].weight.mul_(0.5)
            model[2].bias.data = torch.ones(200, device=DEVICE)
            with GatheredParameters([model[0].weight, None]):
                model[0].weight.data[5] = 0
            saved = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
        assert_same(saved, dict(model.state_dict()))
    twins.check()
    twins.train()


def test_gathered_parameters_can_be_trained_through_but_not_stepped(swap):
    twins = Twins(mlp(), config_for(swap))
    with GatheredParameters(twins.model.parameters(), modifier_rank=0):
        assert twins.model[1].weight.data_ptr()
        twins.backward()
        with pytest.raises(InputError, match="inside"):
            twins.engine.step()
    twins.step()
    twins.check()


def test_looking_at_gathered_parameters_writes_nothing(swap):
    engine = start(mlp(), config_for(swap))
    engine.wait()
    before = engine.stats()["disk_written_bytes"]
    with GatheredParameters(engine.parameters()):
        assert_same(dict(engine.module.state_dict()), dict(mlp().state_dict()))
    engine.wait()
    assert engine.stats()["disk_written_bytes"] == before > 0


def test_a_gathered_parameter_can_be_resized_before_initialize(swap):
    with overspill.zero.Init(config=config_for(swap)):
        layer = torch.nn.Embedding(4, 8)
    with GatheredParameters(layer.weight, modifier_rank=0):
        grown = layer.weight.data.repeat(2, 1)
        layer.weight.data = grown
    assert_same(start(layer, config_for(swap))(torch.arange(8, device=DEVICE)), grown)


@pytest.mark.parametrize("reach", ["full", "local"])
def test_setters_steer_the_next_update(swap, reach):
    twins = Twins(mlp(), config_for(swap))
    twins.train(1)
    twins.backward()
    ours, plain = (model[1].weight for model in twins)
    state = twins.adam.state[plain]
    for name, key, target in [
        ("fp32_param", (), plain.data),
        ("grad", (), plain.grad),
        ("optimizer_state", ("exp_avg",), state["exp_avg"]),
        ("optimizer_state", ("exp_avg_sq",), state["exp_avg_sq"]),
    ]:
        getattr(utils, f"safe_set_{reach}_{name}")(ours, target.uniform_(0.1, 1), *key)
        values = getattr(utils, f"safe_get_{reach}_{name}")(ours, *key)
        assert_same(values, target if reach == "full" else target.flatten())
    utils.safe_update_full_grad_vectorized([ours], lambda gradient, _: -gradient)
    plain.grad.neg_()
    twins.step()
    twins.check()
    with pytest.raises(InputError, match=r"3 values cannot replace the 40000 of .*1\.weight"):
        getattr(utils, f"safe_set_{reach}_fp32_param")(ours, torch.zeros(3))


def test_setting_a_master_sets_the_rounded_weight(swap):
    model = mlp()
    start(model, config_for(swap, torch.bfloat16))
    utils.safe_set_full_fp32_param(model[0].bias, torch.full([200], 1.001))
    assert_same(utils.safe_get_full_fp32_param(model[0].bias), torch.full([200], 1.001))
    assert model[0].bias.tolist() == [1] * 200


def test_the_two_kinds_of_backward_are_not_mixed_up(swap):
    engine = start(mlp(), config_for(swap, gradient_accumulation_steps=2))
    plain = mlp()
    loss_of(plain).backward()
    engine.backward(loss_of(engine))
    engine.zero_grad()
    for _ in range(2):
        loss_of(engine).backward()
        engine.step()
    norm = torch.nn.utils.get_total_norm([p.grad for p in plain.parameters()])
    assert engine.get_global_grad_norm() == pytest.approx(float(norm), rel=1e-5)
    engine.backward(loss_of(engine))
    engine.step()
    loss_of(engine).backward()
    with pytest.raises(InputError, match="use one of them"):
        engine.step()


def test_the_optimizer_s_own_steps_count_and_a_forgotten_schedule_warns(swap):
    engine = start(mlp(), json.dumps(config_for(str(swap), scheduler={"type": "WarmupLR"})))
    loss_of(engine).backward()
    engine.optimizer.step()
    loss_of(engine).backward()
    with pytest.warns(UserWarning, match="scheduler has not moved"):
        engine.optimizer.step()
    assert engine.global_steps == 2


def test_replaced_parameters_do_not_pass_for_training(swap):
    engine = start(mlp(), config_for(swap))
    engine.module.load_state_dict(mlp().state_dict(), assign=True)
    with pytest.raises(InputError, match="assign=True"):
        train(engine)


def test_parameters_over_the_same_memory_are_refused(swap):
    with overspill.zero.Init(config=config_for(swap)):
        tied = mlp()
        tied[1].weight.data = tied[0].weight.data
    overlapping = mlp()
    overlapping[1].bias = torch.nn.Parameter(overlapping[0].weight.data[3])
    for model in (tied, overlapping):
        with pytest.raises(overspill.UnsupportedError, match="same memory"):
            start(model, config_for(swap))


def test_quantised_weights_are_refused_by_name(swap):
    class Params4bit(torch.nn.Parameter):
        pass

    model = mlp()
    model[0].weight = Params4bit(torch.zeros(9, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(overspill.UnsupportedError, match=r"0\.weight is a Params4bit.*quantised"):
        start(model, config_for(swap))


def test_module_state_dict_keeps_a_sparse_buffer(swap):
    model = mlp()
    model.register_buffer("edges", torch.eye(3).to_sparse())
    edges = start(model, config_for(swap)).module_state_dict()["edges"]
    assert edges.is_sparse
    assert_same(edges.to_dense(), torch.eye(3))
