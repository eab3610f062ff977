"""Whatever is done to a paged tensor gives true values or a clear error."""

import copy
import io
import pickle

import numpy
import overspill
import pytest
import torch
from overspill._paged import PagedTensor
from support import Twins, assert_same, config_for, flat, gpt2, loss_of, mlp, start, weights_of
from torch import nn


@pytest.fixture
def twins(swap):
    """Just after a step, while the update may still be in flight."""
    pair = Twins(mlp(), config_for(swap))
    pair.backward()
    pair.step()
    return pair


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not isinstance(value, nn.Module))


READS = {
    "slice": lambda m: m[0].weight[3:90:7, 5].clone(),
    "views": lambda m: torch.cat(m[0].weight.t().chunk(2), 1),
    "index": lambda m: m[0].weight[[1, 5]],
    "item": lambda m: m[0].bias[3].item(),
    "format": lambda m: float(f"{m[0].bias[3]:.8f}"),
    "tolist": lambda m: m[0].bias.tolist(),
    "numpy": lambda m: numpy.array(m[0].weight.detach().cpu().numpy()),
    "tensor": lambda m: torch.asarray(m[0].weight.detach(), copy=True),
    "to": lambda m: m[0].weight.to(torch.float64),
    "state_dict": lambda m: flat(m.state_dict().values()),
    "save-state": lambda m: saved_and_loaded(m.state_dict()),
    "save-model": lambda m: weights_of(saved_and_loaded(m)),
    "pickle": lambda m: pickle.loads(pickle.dumps(m[0].weight)),
    "deepcopy": lambda m: copy.deepcopy(m).double()[0].bias.float(),
    "vector": lambda m: nn.utils.parameters_to_vector(m.parameters()),
}


@pytest.mark.parametrize("read", READS)
def test_reads(twins, read):
    torch.testing.assert_close(*map(READS[read], twins))


def assign_data(model):
    model[0].weight.data = model[1].weight.data * 2


def swap_data_and_back(model):
    former = model[0].weight.data
    model[0].weight.data = torch.zeros_like(former)
    model[1].weight.add_(former)
    model[0].weight.data = former


def assign_items(model):
    model[0].weight[5] = 0.25
    model[1].weight[:, 7] = model[1].weight[9]
    model[2].weight[model[2].weight > 1] = 0


EDITS = {
    "data": assign_data,
    "data-and-back": swap_data_and_back,
    "items": assign_items,
    "in-place": lambda m: m[0].weight.data.mul_(0.5).add_(m[1].weight.t()),
    "strided": lambda m: m[0].weight[::3, 1::2].zero_(),
    "out": lambda m: torch.add(m[1].weight, m[2].weight, out=m[0].weight),
    "foreach": lambda m: torch._foreach_mul_([*m.parameters()], 0.5),
    "init": lambda m: nn.init.normal_(m[0].weight, std=0.05),
    "load_state_dict": lambda m: m.load_state_dict(mlp().state_dict()),
    "to-the-same": lambda m: m.to(m[0].weight.device).float(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_are_kept_and_trained_on(twins, edit):
    for model in twins:
        torch.manual_seed(0)
        with torch.no_grad():
            EDITS[edit](model)
    twins.check()
    twins.train()


def use_as_data(values):
    other = torch.zeros_like(values)
    other.data = values
    return other.sum()


REFUSALS = {
    "data_ptr": lambda m: m[0].weight.data_ptr(),
    "storage": lambda m: m[0].weight.untyped_storage(),
    "dlpack": lambda m: torch.from_dlpack(m[0].weight.detach()),
    "share_memory": lambda m: m.share_memory(),
    "half": lambda m: m.half(),
    "resize": lambda m: m[0].weight.data.resize_(3),
    "transpose": lambda m: m[0].weight.data.t_(),
    "data-of-another-shape": lambda m: setattr(m[0].weight, "data", torch.zeros(3)),
    "data-of-a-view": lambda m: setattr(m[0].bias.detach(), "data", m[1].bias.clone()),
    "as-data-of-another": lambda m: use_as_data(m[0].bias.data),
    "raw-dlpack": lambda m: torch.utils.dlpack.to_dlpack(m[0].weight.detach()),
    "as-storage-of-another": lambda m: torch.zeros(200).set_(m[0].bias.data),
}


@pytest.mark.parametrize("action", REFUSALS)
def test_refusals_leave_the_model_usable(twins, action):
    with pytest.raises(RuntimeError, match="paged"):
        REFUSALS[action](twins.model)
    twins.train()


def test_a_recurrent_weight_as_anothers_data_is_an_error(swap):
    weight = start(nn.LSTM(160, 96), config_for(swap)).module.weight_ih_l0
    with pytest.raises(RuntimeError, match="no memory of its own"):
        use_as_data(weight)


def test_a_numpy_copy_cannot_be_edited(twins):
    with pytest.raises(ValueError, match="read-only"):
        twins.model[0].bias.numpy(force=True)[0] = 1


def test_copies_do_not_follow_training(twins):
    copied, state = copy.deepcopy(twins.model), twins.engine.module_state_dict()
    before = weights_of(twins.model)
    twins.train()
    assert_same((weights_of(copied), flat(state.values())), (before, before))


def test_operators_may_mix_engines(twins, swap):
    other = start(mlp(), config_for(swap)).module
    with torch.no_grad():
        actual = twins.model[0].weight - other[0].weight
    torch.testing.assert_close(actual.cpu(), twins.plain[0].weight.cpu() - mlp()[0].weight)


def set_gradient_aside(model):
    gradient = model[0].weight.grad
    model.zero_grad()
    loss_of(model, 5).backward()
    model[0].weight.grad = gradient + model[0].weight.grad


def halve_gradient(model):
    model[0].weight.grad /= 2
    model[1].weight.grad.data = model[1].weight.grad / 2


GRADIENT_EDITS = {
    "clip-norm": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1e-3),
    "clip-value": lambda m: nn.utils.clip_grad_value_(m.parameters(), 1e-5),
    "mask": lambda m: m[0].weight.grad[::2].zero_(),
    "drop": lambda m: setattr(m[0].weight, "grad", None),
    "halve": halve_gradient,
    "set-aside": set_gradient_aside,
}


@pytest.mark.parametrize("edit", GRADIENT_EDITS)
def test_gradient_edits(twins, edit):
    twins.backward()
    torch.testing.assert_close(*map(GRADIENT_EDITS[edit], twins))
    twins.step()
    twins.check()


def test_a_held_gradient_outlives_the_step(twins):
    twins.backward()
    held = [model[0].weight.grad for model in twins]
    twins.step()
    assert twins.model[0].weight.grad is None
    twins.train()
    torch.testing.assert_close(held[0].clone(), held[1])


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_save_pretrained(swap, tmp_path):
    twins = Twins(gpt2(), config_for(swap))
    twins.train()
    with pytest.raises(overspill.UnsupportedError, match="module_state_dict"):
        twins.model.save_pretrained(tmp_path)
    twins.model.save_pretrained(tmp_path, state_dict=twins.engine.module_state_dict())
    assert_same(weights_of(type(twins.model).from_pretrained(tmp_path)), weights_of(twins.model))


MODULES = {
    "lstm": lambda: nn.LSTM(70, 70, 2),
    "gru": lambda: nn.GRU(70, 70, bidirectional=True),
    "attention": lambda: nn.TransformerEncoderLayer(64, 4, 300, dropout=0),
    "batch-norm": lambda: nn.Sequential(
        nn.Linear(200, 200, bias=False), nn.BatchNorm1d(200), mlp()
    ),
    "weight-norm": lambda: nn.utils.parametrizations.weight_norm(
        nn.Linear(200, 200, bias=False), dim=1
    ),
}


@pytest.mark.parametrize("module", MODULES)
def test_modules_that_use_weights_in_their_own_way(swap, module):
    torch.manual_seed(0)
    Twins(MODULES[module](), config_for(swap)).train(3)


@pytest.mark.parametrize("under_init", [False, True])
def test_an_rnn_does_not_flatten_its_weights_for_cudnn(swap, monkeypatch, under_init):
    monkeypatch.setattr(PagedTensor, "is_cuda", True, raising=False)
    monkeypatch.setattr("torch.backends.cudnn.is_acceptable", lambda tensor: True)
    with overspill.zero.Init(config=config_for(swap), enabled=under_init):
        model = nn.LSTM(8, 8)
    start(model, config_for(swap)).flatten_parameters()
    assert_same(weights_of(saved_and_loaded(model)), weights_of(model))


def test_autocast_sees_each_update(twins):
    autocast = torch.autocast(twins.engine.device.type, torch.bfloat16)
    with autocast:
        twins.engine.backward(before := loss_of(twins.model))
        twins.engine.step()
        after = loss_of(twins.model)
    twins.plain.load_state_dict(twins.model.state_dict())
    with autocast:
        assert after == loss_of(twins.plain) != before


def test_frozen_parameters_of_any_dtype_and_shape(swap):
    values = [
        torch.arange(9),
        torch.tensor([True, False]),
        torch.tensor(2.5, dtype=torch.float64),
        torch.empty(0, 3),
        torch.tensor([1 + 2j, 3 - 4j]),
    ]
    model = nn.ParameterList(nn.Parameter(value.clone(), requires_grad=False) for value in values)
    start(model, config_for(swap))
    assert_same([p.clone() for p in model], values)
    assert_same(model[-1].conj() * 1, values[-1].conj() * 1)
