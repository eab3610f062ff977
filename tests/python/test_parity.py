"""The result is plain PyTorch's to rounding, and placement never changes a bit of it."""

import copy
import functools

import overspill
import pytest
import torch
from overspill.utils import safe_get_full_optimizer_state
from support import (
    ADAM,
    LOSS_SCALE,
    PRECISIONS,
    Twins,
    assert_same,
    config_for,
    flat,
    gpt2,
    llama,
    loss_of,
    masters_of,
    process_figure,
    start,
)

STEPS, ACCUMULATION, CLIPPING = 20, 2, 1.0
RECIPE = {"gradient_accumulation_steps": ACCUMULATION, "gradient_clipping": CLIPPING}

every_dtype = pytest.mark.parametrize("dtype", PRECISIONS, ids=str)


def losses(model, step):
    """Adam ignores a constant factor, so clipping shows only if the norm varies."""
    for micro_batch in range(ACCUMULATION):
        yield loss_of(model, step * ACCUMULATION + micro_batch) * (0.125, 1, 4)[step % 3]


def train_paged(engine, steps):
    """Returns the weights that each step began with."""
    history = []
    for step in range(steps):
        history.append(engine.module_state_dict())
        for loss in losses(engine, step):
            engine.backward(loss)
            engine.step()
    assert engine.skipped_steps == 0
    return history


def train_plain(model, device, dtype, master_dtype, clipping=CLIPPING, history=None, **adam):
    """Returns the masters. With a history, gradients are taken at its weights instead."""
    model = copy.deepcopy(model).to(device)
    masters = [p.detach().to(master_dtype, copy=True) for p in model.parameters()]
    optimizer = torch.optim.AdamW(masters, **ADAM | adam)
    scale = LOSS_SCALE if dtype == torch.float16 else 1
    for step in range(STEPS):
        for parameter, master in zip(model.parameters(), masters, strict=True):
            parameter.data, master.grad = master.to(dtype, copy=True), torch.zeros_like(master)
        if history:
            model.load_state_dict(history[step])
        for loss in losses(model, step):
            gradients = torch.autograd.grad(loss / ACCUMULATION * scale, [*model.parameters()])
            for master, gradient in zip(masters, gradients, strict=True):
                master.grad += gradient.to(master_dtype) / scale
        torch.nn.utils.clip_grad_norm_(masters, clipping)
        optimizer.step()
    return flat(masters).double()


@every_dtype
@pytest.mark.parametrize("build", [llama, gpt2])
def test_matches_pytorch(swap, build, dtype):
    engine = start(build(), config_for(swap, dtype, **RECIPE))
    plain = functools.partial(train_plain, copy.deepcopy(engine.module), engine.device)
    history = train_paged(engine, STEPS)
    ours = masters_of(engine)

    def check(reference, exact, times):
        expected = reference()
        tolerance = times * expected.dist(exact)
        assert ours.dist(expected) < tolerance
        assert ours.dist(reference(clipping=torch.inf)) > tolerance
        assert ours.dist(reference(weight_decay=0)) > tolerance

    reference = functools.partial(plain, dtype, torch.float32)
    check(reference, plain(torch.float64, torch.float64), 4 if dtype == torch.float32 else 1)
    if dtype != torch.float32:
        # One weight that rounds the other way parts two 16-bit runs. Given the same gradients,
        # the masters must agree as closely as in fp32.
        exact = plain(dtype, torch.float64, history=history)
        check(functools.partial(reference, history=history), exact, 4)


def test_bytes_really_go_to_disk(swap):
    engine = start(llama(), config_for(swap, **RECIPE))
    count = sum(p.numel() for p in engine.parameters())

    def traffic():
        engine.wait()
        counted = [engine.stats()[f"disk_{way}_bytes"] for way in ("read", "written")]
        return torch.tensor(
            [counted, [process_figure("io", f"{w}_bytes") for w in ("read", "write")]]
        )

    before = traffic()
    train_paged(engine, 3)
    counted, seen_by_kernel = traffic() - before
    assert counted.min() > 3 * 12 * count
    assert (seen_by_kernel >= counted).all()
    stats = engine.stats()
    assert stats["disk"]["weight_bytes"] > 0.9 * 4 * count
    assert stats["disk"]["state_bytes"] > 0.9 * 8 * count
    assert stats["host"]["peak_bytes"] <= 640 * 1024


def final_state(config):
    engine = start(gpt2(), config | RECIPE)
    for step in range(4):
        # Nothing reads the weights here, so each update overlaps the next forward pass.
        for loss in losses(engine, step):
            engine.backward(loss)
            engine.step()
    moments = [
        safe_get_full_optimizer_state(parameter, name)
        for parameter in engine.parameters()
        for name in ("exp_avg", "exp_avg_sq")
    ]
    return engine.stats(), (masters_of(engine), flat(moments), engine.get_global_grad_norm())


@pytest.fixture(scope="module")
def unpaged():
    @functools.cache
    def state_for(dtype):
        return final_state(config_for("", dtype, "none", "none", stage=0, overspill={}))[1]

    return state_for


def tight(**settings):
    return {"overspill": {"host_memory": "1MiB", **settings}}


TIERS = ("none", "cpu", "nvme")
VARIANTS = {
    **{
        f"{weights}-{state}": {"weights": weights, "state": state, "overspill": {}}
        for weights in TIERS
        for state in TIERS
    },
    "stage-2": {"stage": 2, "weights": "none"},
    "nothing-cached": {},
    "weights-cached": tight(host_memory="2MiB"),
    "some-state-cached": tight(host_memory="4MiB"),
    "small-window": tight(device_memory="512KiB"),
    "device-cache": tight(device_memory="2MiB"),
    "1-thread": tight(threads=1),
    "5-threads": tight(threads=5, host_memory="3MiB"),
    "small-requests": {"aio": {"block_size": 4096, "queue_depth": 2}},
}


@every_dtype
@pytest.mark.parametrize("variant", VARIANTS)
def test_placement_gives_the_same_bits(swap, unpaged, dtype, variant):
    assert_same(final_state(config_for(swap, dtype, **VARIANTS[variant]))[1], unpaged(dtype))


@every_dtype
@pytest.mark.parametrize("io", ["uring", "threads"])
def test_io_back_ends_give_the_same_bits(swap, unpaged, dtype, io):
    if io == "uring" and start(gpt2(), config_for(swap)).stats()["io"] != io:
        pytest.skip("the kernel refuses io_uring")
    stats, state = final_state(config_for(swap, dtype, **tight(io=io)))
    assert stats["io"] == io
    assert stats["disk_read_bytes"] > 0
    assert_same(state, unpaged(dtype))


@every_dtype
@pytest.mark.parametrize("name", ["avx512", "avx2", "scalar"])
def test_instruction_sets_give_the_same_bits(swap, unpaged, monkeypatch, dtype, name):
    expected = unpaged(dtype)
    monkeypatch.setenv("OVERSPILL_ISA", name)
    try:
        stats, state = final_state(config_for(swap, dtype))
    except overspill.InputError as error:
        if "this processor does not run" in str(error):
            pytest.skip(f"no {name}")
        raise
    assert stats["instruction_set"] == name
    assert_same(state, expected)


def test_a_rate_changed_straight_after_step_applies_to_the_next_step_only(swap):
    def groups(model):
        layers = ([*module.parameters(recurse=False)] for module in model.modules())
        return [{"params": parameters} for parameters in layers if parameters]

    model = llama()
    twins = Twins(model, config_for(swap), model_parameters=groups(model))
    twins.adam = torch.optim.AdamW(groups(twins.plain), **ADAM)
    for step in range(6):
        twins.backward()
        twins.step()
        for optimizer in (twins.engine.optimizer, twins.adam):
            for number, group in enumerate(optimizer.param_groups):
                group["lr"] = ADAM["lr"] * ((step + number) % 3)
    twins.check()
