"""What only a real GPU can show. With REHEARSE_ON_CPU=1 these run without one, at small sizes."""

import contextlib
import functools
import os
from unittest import mock

import against_fsdp
import pytest
import test_parity
import torch
from overspill.utils import safe_get_full_optimizer_state
from support import PRECISIONS, Twins, assert_same, config_for, flat, llama, masters_of, mlp, start

ON_GPU = torch.cuda.is_available()
GIB = 2**30

pytestmark = pytest.mark.skipif(
    not ON_GPU and not os.environ.get("REHEARSE_ON_CPU"), reason="no GPU"
)
every_dtype = pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
every_tier = pytest.mark.parametrize("tier", ["device", "host", "disk"])


def config_in(tier, swap, dtype, device_memory, host_memory, **sections):
    """Spare memory is a cache, so only tight budgets keep state in a lower tier."""
    floor, budgets = {
        "device": ("none", {}),
        "host": ("cpu", {"device_memory": device_memory}),
        "disk": ("nvme", {"device_memory": device_memory, "host_memory": host_memory}),
    }[tier]
    return config_for(swap, dtype, floor, floor, overspill=budgets, **sections)


def assert_state_is_in(tier, engine):
    assert engine.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    state = {name: engine.stats()[name]["state_bytes"] for name in ("device", "host", "disk")}
    assert state[tier] > 0.8 * sum(state.values())


@every_dtype
def test_parity_to_rounding(tmp_path, dtype):
    test_parity.test_matches_pytorch(tmp_path, llama, dtype)


@every_tier
def test_parity_in_every_tier(tmp_path, tier):
    twins = Twins(llama(), config_in(tier, tmp_path, torch.float32, "768KiB", "640KiB"))
    assert_state_is_in(tier, twins.engine)
    twins.train(3)


def final_state(tier, swap, dtype, on_stream=contextlib.nullcontext):
    """The gradients come from exact operations on the weights, so any device gives the same."""
    recipe = {"gradient_accumulation_steps": 2, "gradient_clipping": 1.0}
    engine = start(mlp(601, 12), config_in(tier, swap, dtype, "6MiB", "4MiB", **recipe))
    assert_state_is_in(tier, engine)
    generator = torch.Generator().manual_seed(0)
    parameters = [*engine.parameters()]
    noises = [torch.randn(p.shape, generator=generator).to(engine.device) for p in parameters]
    for _ in range(6):
        with on_stream():
            loss = 0
            for parameter, noise in zip(parameters, noises, strict=True):
                if on_stream is not contextlib.nullcontext:
                    torch.cuda._sleep(2_000_000)  # the stream lags, so a missing wait shows
                wide = parameter * torch.ones((1,), device=engine.device)
                loss = loss + (wide * (wide.detach() + noise)).sum()
            engine.backward(loss)
            engine.step()
    assert engine.skipped_steps == 0
    names = ("exp_avg", "exp_avg_sq")
    moments = flat(safe_get_full_optimizer_state(p, name) for p in parameters for name in names)
    return masters_of(engine), moments, engine.get_global_grad_norm()


@functools.cache
def state_on_cpu(dtype):
    with mock.patch("torch.cuda.is_available", return_value=False):
        return final_state("device", "", dtype)


@every_tier
@every_dtype
def test_same_bits_as_the_cpu(tmp_path, tier, dtype):
    assert_same(final_state(tier, tmp_path, dtype), state_on_cpu(dtype))


@pytest.mark.skipif(not ON_GPU, reason="no GPU")
@every_tier
def test_same_bits_on_side_streams(tmp_path, tier):
    def on_new_stream():
        """Nothing but the engine orders one micro-batch's stream after the last one's."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(stream)

    state = final_state(tier, tmp_path, torch.bfloat16, on_new_stream)
    assert_same(state, state_on_cpu(torch.bfloat16))


def test_three_billion_parameters_train_in_8_gib():
    model = against_fsdp.build_llama(*((3072, 26) if ON_GPU else (64, 2)))
    if ON_GPU:
        assert sum(p.numel() for p in model.parameters()) > 3e9
        # Takes the rest of the GPU, so that the default budget has to find the fit by itself.
        free, total = torch.cuda.mem_get_info()
        _ballast = torch.empty(min(free, max(0, total - 8 * GIB)), dtype=torch.uint8, device="cuda")
    engine = against_fsdp.offloaded(model)
    tokens = torch.randint(against_fsdp.VOCABULARY, (1, 256), device=engine.device)
    losses = [against_fsdp.train_step(engine, engine.optimizer, tokens) for _ in range(4)]
    print(losses, engine.stats())
    engine.close()
    assert losses[-1] < losses[0]
