"""Each refusal names its cause and leaves the model as it was."""

import re
import resource
import shutil

import overspill
import pytest
import torch
from overspill import BudgetError, InputError, StorageError, UnsupportedError
from support import Twins, assert_same, config_for, drawn_on_device, mlp, start, train, weights_of
from torch import nn


@pytest.fixture
def refused(swap):
    """Returns the message, having checked that the model is untouched and can still be trained."""

    def check(error, message, config, **arguments):
        model = mlp()
        with pytest.raises(error, match=message) as caught:
            start(model, config, **arguments)
        assert all(type(p) is nn.Parameter for p in model.parameters())
        assert_same(weights_of(model), weights_of(mlp()))
        Twins(model, config_for(swap.parent, state="cpu", overspill={})).train()
        return str(caught.value)

    return check


def test_unset_path(refused):
    refused(InputError, "nvme_path is not set", config_for(None))


def test_unwritable_path(refused, tmp_path):
    # Permissions do not stop root, but a file in the way does.
    (tmp_path / "file").touch()
    refused(StorageError, "nvme_path .*file", config_for(tmp_path / "file" / "swap"))


def test_full_disk(swap):
    # Parameters over one element each, whose state is over twice what is free.
    count = shutil.disk_usage(swap.parent).free // (16 * 2**26) * 2 + 2
    model = nn.ParameterList(torch.zeros(1).expand(2**26) for _ in range(count))
    with pytest.raises(StorageError, match="too full"):
        start(model, config_for(swap, overspill={"host_memory": f"{count + 16}MiB"}))
    assert all(type(p) is nn.Parameter for p in model.parameters())


def test_file_size_limit(refused, swap):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        refused(StorageError, "ulimit -f", config_for(swap))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_broken_json(refused, tmp_path):
    (tmp_path / "config.json").write_text('{\n  "bf16": {"enabled" true}\n}')
    refused(InputError, r"line 2, column \d+", tmp_path / "config.json")


def test_missing_config_file(refused, tmp_path):
    refused(overspill.OverspillError, r"absent\.json", tmp_path / "absent.json")


@pytest.mark.parametrize("budget", ["host_memory", "device_memory"])
def test_a_small_budget_names_one_that_works(refused, swap, budget):
    message = refused(BudgetError, budget, config_for(swap, overspill={budget: "8KiB"}))
    least = re.search(r"at least ([\d.]+ ?\w+)", message)[1]
    Twins(mlp(), config_for(swap, overspill={budget: least})).train()


def test_a_model_from_zero_init_survives_a_refusal(swap):
    with overspill.zero.Init(config=config_for(swap, overspill={"device_memory": "8KiB"})):
        model = mlp()
    with pytest.raises(BudgetError):
        start(model, config_for(swap, overspill={"device_memory": "8KiB"}))
    assert_same(weights_of(model), weights_of(drawn_on_device(mlp)))
    train(start(model, config_for(swap)))


@pytest.mark.parametrize(
    ("error", "message", "sections"),
    [
        (InputError, "int4", {"overspill": {"state": "int4"}}),
        (UnsupportedError, "(?i)lamb", {"optimizer": {"type": "Lamb"}}),
        (UnsupportedError, "OneCycle", {"scheduler": {"type": "OneCycle"}}),
        (InputError, "gradient_clipping", {"gradient_cliping": 1}),
        (InputError, "only JSON values", {"gradient_clipping": object()}),
    ],
)
def test_bad_settings(refused, swap, error, message, sections):
    refused(error, message, config_for(swap, **sections))


@pytest.mark.parametrize(
    ("error", "message", "optimizer"),
    [
        (UnsupportedError, "SGD", torch.optim.SGD),
        (UnsupportedError, "amsgrad", lambda p: torch.optim.AdamW(p, amsgrad=True)),
        (InputError, "not in the model", lambda _: torch.optim.AdamW(mlp().parameters())),
    ],
)
def test_bad_optimizers(refused, swap, error, message, optimizer):
    refused(error, message, config_for(swap), optimizer=optimizer)


@pytest.mark.parametrize(
    ("size", "rank", "message"),
    [("two", "0", "WORLD_SIZE is 'two'"), ("2", "", "RANK is ''"), ("2", "2", "rank 2 of 2")],
)
def test_a_launcher_s_bad_variables(swap, monkeypatch, size, rank, message):
    monkeypatch.setenv("WORLD_SIZE", size)
    monkeypatch.setenv("RANK", rank)
    with pytest.raises(InputError, match=message):
        start(mlp(), config_for(swap))


def test_a_model_without_values(swap):
    with pytest.raises(InputError, match="meta device"):
        start(mlp().to("meta"), config_for(swap))


def test_a_bad_rate_keeps_the_gradients(swap):
    twins = Twins(mlp(), config_for(swap))
    twins.backward()
    group = twins.engine.optimizer.param_groups[0]
    rate, group["lr"] = group["lr"], -1
    with pytest.raises(InputError, match="lr"):
        twins.engine.step()
    group["lr"] = rate
    twins.step()
    twins.check()
