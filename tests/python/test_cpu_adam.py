"""DeepSpeedCPUAdam on its own, against torch's Adam."""

import copy
import subprocess
import sys

import pytest
import torch
from overspill import InputError, UnsupportedError
from overspill.ops.adam import DeepSpeedCPUAdam
from support import ADAM, assert_same, flat

# Some span several threads' shares, and many share one.
SHAPES = [(), (0,), (700_001,), (3, 5, 7), *[(1000,)] * 300, (300_000,)]


def parameters(dtype=torch.float32, shapes=SHAPES):
    torch.manual_seed(0)
    made = [torch.randn(shape).to(dtype) for shape in shapes]
    return [p.requires_grad_() for p in (*made, torch.randn(6, 9).to(dtype).t())]


def groups_of(tensors):
    return [{"params": tensors[::2]}, {"params": tensors[1::2], "lr": 0.02, "weight_decay": 0}]


def step(optimizer, tensors, seed):
    """A third of the tensors have no gradient, so their step counts differ."""
    torch.manual_seed(seed)
    for number, p in enumerate(tensors):
        p.grad = None if number % 3 == seed else torch.randn(p.shape).bfloat16().to(p.dtype)
    optimizer.step()


def trained(kind, tensors, steps=3, **settings):
    optimizer = kind(groups_of(tensors), **ADAM, **settings)
    for seed in range(steps):
        step(optimizer, tensors, seed)
    return optimizer


@pytest.mark.parametrize("reference", [torch.optim.AdamW, torch.optim.Adam])
def test_it_matches_torch_on_any_number_of_threads(reference):
    expected, one, three = parameters(), parameters(), parameters()
    trained(reference, expected)
    trained(DeepSpeedCPUAdam, one, adamw_mode=reference is torch.optim.AdamW)
    torch.testing.assert_close(flat(one), flat(expected), rtol=1e-6, atol=2e-5)
    torch.set_num_threads(3)
    try:
        trained(DeepSpeedCPUAdam, three, adamw_mode=reference is torch.optim.AdamW)
    finally:
        torch.set_num_threads(1)
    assert_same(flat(three), flat(one))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_rounded_once(dtype):
    narrow = parameters(dtype)
    wide = [p.detach().float().requires_grad_() for p in narrow]
    trained(DeepSpeedCPUAdam, narrow, steps=1)
    trained(torch.optim.AdamW, wide, steps=1)
    half_unit = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(flat(narrow).float(), flat(wide), rtol=half_unit, atol=1e-6)


def test_saved_state_resumes_exactly_in_bf16():
    whole, resumed = (parameters(torch.bfloat16, [(50,)] * 3) for _ in range(2))
    trained(DeepSpeedCPUAdam, whole)
    saved = copy.deepcopy(trained(DeepSpeedCPUAdam, resumed, steps=2).state_dict())
    optimizer = DeepSpeedCPUAdam(groups_of(resumed))
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"], saved["state"])
    step(optimizer, resumed, 2)
    assert_same(flat(resumed), flat(whole))


def test_refusals_change_nothing():
    tensors = parameters(shapes=[(5,), (5,)])
    optimizer = trained(DeepSpeedCPUAdam, tensors, steps=4)
    before = copy.deepcopy((tensors[:2], optimizer.state_dict()["state"]))
    optimizer.param_groups[1]["lr"] = -1
    with pytest.raises(InputError, match="group 1: lr"):
        optimizer.step()
    tensors[2].data = torch.zeros(99)
    with pytest.raises(InputError, match="own size"):
        optimizer.step()
    assert_same((tensors[:2], optimizer.state_dict()["state"]), before)
    with pytest.raises(UnsupportedError, match="float64"):
        trained(DeepSpeedCPUAdam, parameters(torch.float64, [(5,)]))
    with pytest.raises(UnsupportedError, match="amsgrad"):
        DeepSpeedCPUAdam(tensors, amsgrad=True)


FORKING_JOB = """
import multiprocessing, torch

def update():
    from overspill.ops.adam import DeepSpeedCPUAdam

    tensors = [torch.zeros(1000, requires_grad=True) for _ in range(1000)]
    for tensor in tensors:
        tensor.grad = torch.ones(1000)
    DeepSpeedCPUAdam(tensors).step()

torch.set_num_threads(2)
torch.ones(10**6).add_(1)  # starts the threads
import torch._dynamo  # once, and not in each process
for _ in ("imported by the child", "imported by the parent"):
    child = multiprocessing.get_context("fork").Process(target=update, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    update()
"""


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    subprocess.run([sys.executable, "-c", FORKING_JOB], check=True)
