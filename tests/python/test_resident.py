"""Weights that stay on the device, which linear layers borrow as plain tensors."""

import _thread
import gc
import threading

import pytest
import torch
from overspill import _lazy, _loans
from overspill.zero import GatheredParameters
from support import (
    Twins,
    assert_same,
    batch_for,
    config_for,
    loss_of,
    masters_of,
    mlp,
    start,
    train,
)
from test_models import MODELS, PATTERNS, WIRINGS, Layers, chain, check_steps

pytestmark = pytest.mark.skipif(
    not _loans._CAN_REDIRECT, reason="this PyTorch is too old for loans"
)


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


def edit(weight):
    weight.data.mul_(2)


def rebind(weight):
    weight.data = weight.data * 2


def swap_and_back(weight):
    former = weight.data
    weight.data = former * 2
    weight.data = former


def edit_after_a_gather(weight):
    with GatheredParameters(weight):
        assert weight.data_ptr()
    edit(weight)


@pytest.mark.parametrize(
    ("change", "gathered"),
    [
        (edit, True),
        (edit, False),
        (rebind, False),
        (swap_and_back, False),
        (edit_after_a_gather, False),
    ],
)
def test_a_change_between_the_passes_is_seen_as_in_pytorch(change, gathered):
    def work(model):
        first = loss_of(model)
        with GatheredParameters(model[1].weight, enabled=gathered):
            change(model[1].weight)
            (first + loss_of(model, 1)).backward()

    check_steps(Twins(mlp(), resident()), work, 2)


def test_a_stale_graph_under_hooks_waits_for_the_update(swap):
    config = config_for(swap, torch.bfloat16, "none", "nvme", overspill={"host_memory": "8MiB"})
    engine = start(mlp(1024, 6), config)
    batch = batch_for(engine).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        stale = engine(batch).sum()
    train(engine)
    at_once = torch.autograd.grad(stale, batch)
    assert_same(at_once, torch.autograd.grad(engine(batch).sum(), batch))


def test_a_backward_pass_on_a_thread_without_python_frames(swap):
    """A GPU's backward passes all run on one."""
    twins = Twins(mlp(), config_for(swap))
    loss, done = loss_of(twins.model), threading.Event()
    engine = torch.autograd.Variable._execution_engine
    loss.register_hook(lambda _: engine.queue_callback(done.set))
    arguments = (loss,), (torch.ones_like(loss),), False, False, ()
    options = {"allow_unreachable": True, "accumulate_grad": True}
    _thread.start_new_thread(engine.run_backward, arguments, options)
    assert done.wait(30)
    loss_of(twins.plain).backward()
    twins.step()
    twins.check()


def test_closing_is_refused_during_another_thread_s_pass():
    twins = Twins(mlp(), resident())
    loss, begun, go_on = loss_of(twins.model), threading.Event(), threading.Event()
    loss.register_hook(lambda _: begun.set() or (go_on.wait(30) and None))
    thread = threading.Thread(target=loss.backward)
    thread.start()
    begun.wait(30)
    try:
        with pytest.raises(RuntimeError, match="in use"):
            twins.engine.close()
    finally:
        go_on.set()
        thread.join()
    loss_of(twins.plain).backward()
    twins.step()
    twins.check()


def initialise_again(engine):
    start(engine.module, resident())
    gc.collect()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (train, "modified"),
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
