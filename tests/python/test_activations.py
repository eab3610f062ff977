"""Checkpoints' inputs are paged within the budget, and not a bit of the result changes."""

import _thread
import functools
import queue
import weakref

import overspill
import pytest
import torch
import torch.utils.checkpoint
from overspill import _activations, checkpointing
from support import MIB, VOCABULARY, assert_same, config_for, llama, masters_of, start
from torch import nn

PAGED = {"activation_checkpointing": {"cpu_checkpointing": True, "partition_activations": True}}
BUDGET, LAYERS, ROWS, WIDTH = MIB, 8, 8192, 16
SAVED_BYTES = LAYERS * ROWS * WIDTH * 4
CHECKPOINTS = {
    "ours": checkpointing.checkpoint,
    "reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
}


class Stack(nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        torch.manual_seed(0)
        self.checkpoint, self.storages = checkpoint, []
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.1))
            for _ in range(LAYERS)
        )

    def forward(self):
        x = torch.randn(ROWS, WIDTH, device=self.layers[0][0].bias.device, requires_grad=True)
        for layer in self.layers:
            self.storages.append(weakref.ref(x.untyped_storage()))
            x = self.checkpoint(layer, x)
        return x.square().mean()


def engine_for(swap, model, **sections):
    return start(model, config_for(swap, **{"overspill": {"host_memory": BUDGET}} | sections))


def trained(engine, loss_of=lambda engine: engine(), passes=1):
    for _ in range(2):
        loss = loss_of(engine)
        for _ in range(passes):
            engine.backward(loss, retain_graph=passes > 1)
        engine.step()
    engine.wait()
    return masters_of(engine)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_four_times_the_budget(swap, kind, passes):
    assert SAVED_BYTES == 4 * BUDGET
    expected = trained(engine_for(swap, Stack(lambda layer, x: layer(x))), passes=passes)
    engine = engine_for(swap, Stack(CHECKPOINTS[kind]), **PAGED)
    assert_same(trained(engine, passes=passes), expected)
    stats = engine.stats()
    assert stats["host"]["peak_bytes"] <= BUDGET
    assert min(stats["disk_written_bytes"], stats["disk_read_bytes"]) > 2 * (SAVED_BYTES - BUDGET)
    assert stats["disk"]["peak_bytes"] < 2 * SAVED_BYTES + BUDGET * (passes - 1)


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_the_originals_are_freed(swap, kind, paged):
    engine = engine_for(swap, Stack(CHECKPOINTS[kind]), **PAGED if paged else {})
    loss = engine()
    # The first is a leaf, which its graph holds.
    assert [storage() is None for storage in engine.storages[1:]] == [paged] * (LAYERS - 1)
    engine.backward(loss)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize("reentrant", [True, False])
def test_hugging_face_checkpointing(swap, reentrant):
    tokens = torch.randint(VOCABULARY, (32, 32))

    def loss_of(engine):
        return engine(tokens.to(engine.device), labels=tokens.to(engine.device)).loss

    engines = engine_for(swap, llama()), engine_for(swap, llama(), **PAGED)
    for engine in engines:
        engine.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(*(trained(engine, loss_of) for engine in engines))
    disk = engines[1].stats()["disk"]
    planned = disk["weight_bytes"] + disk["gradient_bytes"] + disk["state_bytes"]
    assert disk["peak_bytes"] - planned > tokens.numel() * 64 * 4


def test_tensors_may_be_saved_on_a_thread_without_python_frames(swap):
    """As when a forward pass on a GPU takes a gradient with create_graph."""
    engine, results = engine_for(swap, Stack(None), **PAGED), queue.SimpleQueue()
    x = torch.ones(3, device=engine.device, requires_grad=True)
    hooks = _activations.paging_checkpoints(engine._store)
    push = torch._C._autograd._push_saved_tensors_default_hooks
    calls = functools.partial(push, hooks.pack_hook, hooks.unpack_hook), functools.partial(x.sin)
    _thread.start_new_thread(list, (map(results.put, map(functools.partial.__call__, calls)),))
    results.get(timeout=30)
    assert_same(torch.autograd.grad(results.get(timeout=30).sum(), x)[0], x.detach().cos())


def test_a_model_without_checkpoints_pages_nothing(swap):
    engine = engine_for(swap, Stack(lambda layer, x: layer(x)), **PAGED)
    trained(engine)
    assert engine.stats()["disk"]["peak_bytes"] < BUDGET


def test_an_edit_of_a_saved_tensor_is_still_refused(swap):
    engine = engine_for(swap, Stack(lambda layer, x: layer(x).exp().mul_(0.5)), **PAGED)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(engine())


def test_arguments_come_back_with_their_layouts(swap):
    engine = engine_for(swap, Stack(None), **PAGED)
    base = torch.randn(300, 70, device=engine.device)
    given = [base.t(), base[3:, 5::2], base[1].expand(9, 70), base > 0, base[:0], base[2, 2]]
    given += [base.cfloat().conj(), base.bfloat16()[1:], "text"]
    seen = []

    def function(*arguments, x):
        seen.append(arguments)
        return [x.sin()]

    x = base.clone().requires_grad_()
    checkpointing.checkpoint(function, *given, x=x).sum().backward()
    assert_same(x.grad, base.cos())
    assert seen[1][0].data_ptr() != base.data_ptr()
    torch.testing.assert_close(seen[1][:-1], given[:-1], rtol=0, atol=0, check_stride=True)


def test_configure_pages_without_the_config(swap, monkeypatch):
    monkeypatch.setattr(checkpointing, "_settings", checkpointing._Settings())
    checkpointing.configure(None, partition_activations=True, checkpoint_in_cpu=True)
    assert checkpointing.is_configured()
    engine = engine_for(swap, Stack(checkpointing.checkpoint))
    trained(engine)
    assert engine.stats()["disk_read_bytes"] > SAVED_BYTES


def test_with_no_disk_the_budget_is_an_error(swap):
    engine = engine_for(swap, Stack(CHECKPOINTS["ours"]), weights="cpu", state="cpu", **PAGED)
    with pytest.raises(overspill.BudgetError, match=r"raise overspill\.host_memory"):
        engine()
