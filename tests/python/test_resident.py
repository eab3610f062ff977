"""Weights that stay on the device, which linear layers borrow as plain tensors."""

import gc

import pytest
import torch
from overspill import _lazy
from support import Twins, assert_same, config_for, loss_of, masters_of, mlp, start, train
from test_models import MODELS, PATTERNS, WIRINGS, Layers, chain, check_steps


def resident(dtype=torch.float32):
    """The state is on the host, so updates run in the background where there is a GPU."""
    return config_for("", dtype, "none", "cpu", overspill={})


@pytest.mark.parametrize("name", ["llama", "encoder-layer", "parametrized", *WIRINGS])
def test_models(name):
    build, loss = MODELS[name]
    torch.manual_seed(0)
    check_steps(Twins(build(), resident()), lambda model: loss(model).backward(), 2)


@pytest.mark.parametrize("work", PATTERNS)
def test_patterns(work):
    check_steps(Twins(Layers(chain), resident()), work, 2)


def test_a_layer_s_products_do_not_enter_python(monkeypatch):
    engine = start(torch.nn.Linear(8, 8, bias=False), resident())
    seen, handler_for = [], _lazy._handler_for
    monkeypatch.setattr(_lazy, "_handler_for", lambda func: seen.append(func) or handler_for(func))
    engine(torch.ones(2, 8, device=engine.device, requires_grad=True)).sum().backward()
    assert seen == [torch.ops.aten.t.default]


def test_a_script_s_own_transpose_still_edits_through_the_engine():
    engine = start(mlp(), resident(torch.float16))
    train(engine)
    for parameter in engine.parameters():
        parameter.t().detach().zero_()
    assert not masters_of(engine).any()


def test_an_edit_between_the_passes_is_seen_as_in_pytorch():
    twins = Twins(mlp(), resident())
    for model in twins:
        loss = loss_of(model)
        model[1].weight.data.mul_(2)
        loss.backward()
    assert_same(*(model[0].weight.grad.clone() for model in twins))


def rebind(engine):
    engine.module[2].weight.data = engine.module[2].weight.data * 2


def initialise_again(engine):
    start(engine.module, resident())
    gc.collect()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (train, "modified"),
        (rebind, "after the backward pass"),
        (initialise_again, "initialised again"),
        (lambda engine: engine.close(), "closed"),
    ],
)
def test_a_graph_never_reads_weights_that_have_gone(change, message):
    engine = start(mlp(), resident())
    batch = torch.ones(2, 200, device=engine.device, requires_grad=True)
    stale = engine(batch).sum()
    change(engine)
    with pytest.raises(RuntimeError, match=message):
        torch.autograd.grad(stale, batch)
