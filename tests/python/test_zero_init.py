"""Building and loading models under zero.Init."""

import overspill
import pytest
import torch
from support import (
    DEVICE,
    MIB,
    PRECISIONS,
    assert_same,
    config_for,
    drawn_on_device,
    gpt2,
    llama,
    masters_of,
    spawn,
    start,
    train,
    weights_of,
)
from torch import nn


def assert_train_alike(built, plain, config):
    engines = start(built, config), start(plain, config)
    assert_same(*map(weights_of, engines))
    for engine in engines:
        train(engine, 2)
    assert_same(*map(masters_of, engines))


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize("build", [llama, gpt2])
def test_same_as_a_plain_build(swap, build, dtype):
    config = config_for(swap, dtype)
    with overspill.zero.Init(config_dict_or_path=config):
        model = drawn_on_device(build)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (build is gpt2)
    assert_train_alike(model, drawn_on_device(build), config)


def test_layers_made_by_copying(swap):
    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(64, 4, 300, dropout=0, batch_first=True)
        return nn.TransformerEncoder(layer, 2)

    with overspill.zero.Init(config=config_for(swap)):
        model = drawn_on_device(build)
    assert not any(type(p) is nn.Parameter for p in model.parameters())
    assert_train_alike(model, drawn_on_device(build), config_for(swap))


@pytest.mark.parametrize(
    "change",
    [{"gradient_clipping": 0.1}, {"dtype": torch.bfloat16}, {"state": "cpu", "overspill": {}}],
    ids=str,
)
def test_the_config_given_to_initialize_wins(swap, change):
    with overspill.zero.Init(config=config_for(swap)):
        model = gpt2()
    assert_train_alike(model, drawn_on_device(gpt2), config_for(swap, **change))


@pytest.mark.parametrize("build", [llama, gpt2])
def test_from_pretrained_and_resizing(swap, tmp_path, build):
    saved = build()
    saved.save_pretrained(tmp_path)

    def load():
        model = type(saved).from_pretrained(tmp_path).to(DEVICE)
        torch.manual_seed(0)
        model.resize_token_embeddings(1100, mean_resizing=False)
        return model

    with overspill.zero.Init(config=config_for(swap)):
        model = load()
    assert not any(type(p) is nn.Parameter for p in model.parameters())
    assert_train_alike(model, load(), config_for(swap))


def test_the_model_is_never_whole_in_memory(swap):
    script = """
config = config_for(swap, overspill={"host_memory": "16MiB"})
train(start(mlp(), config))  # so that PyTorch has loaded all that it will
before = process_figure("status", "VmHWM")
with overspill.zero.Init(config=config):
    model = mlp(1024, 80)
engine = start(model, config)
train(engine)
engine.wait()
print(process_figure("status", "VmHWM") - before)
"""
    growth_kib, _ = spawn(swap, script).communicate()
    assert int(growth_kib) * 1024 < 80 * 4 * MIB / 2


def test_nothing_is_paged_outside_the_context(swap):
    with pytest.raises(ZeroDivisionError), overspill.zero.Init(config=config_for(swap)):
        raise ZeroDivisionError
    with overspill.zero.Init(enabled=False):
        assert type(nn.Linear(2, 2).weight) is nn.Parameter


def test_a_warning_about_the_config_is_given_once(swap, caplog):
    config = config_for(swap, no_such_setting=1)
    with overspill.zero.Init(config=config):
        model = gpt2()
    start(model, config)
    assert caplog.text.count("no_such_setting") == 1
