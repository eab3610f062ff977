"""Models of many kinds, and ways of using them, train from disk as they do in plain PyTorch."""

import copy
import functools

import overspill
import pytest
import torch
import transformers as hf
from overspill._recurrent import wrap_operators
from support import (
    ADAM,
    VOCABULARY,
    Twins,
    assert_same,
    config_for,
    drawn_on_device,
    flat,
    gpt2,
    llama,
    loss_of,
    mlp,
    start,
)
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

WIDTH = 160
TEXT = {"vocab_size": VOCABULARY}
LAYERS = {"hidden_size": 64, "intermediate_size": 272, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4}


def device_of(model):
    return next(model.parameters()).device


def rows(model):
    return torch.randn(6, WIDTH).to(device_of(model))


def plain_loss(model):
    return model(rows(model)).square().mean()


def text_loss(model):
    tokens = torch.randint(VOCABULARY, (2, 12)).to(device_of(model))
    return model(input_ids=tokens, labels=tokens).loss


def image_loss(model):
    images, labels = torch.randn(4, 3, 16, 16), torch.randint(2, (4,))
    return model(images.to(device_of(model)), labels=labels.to(device_of(model))).loss


def gradients_of(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


def twins_on_disk(swap, build):
    torch.manual_seed(0)
    return Twins(build(), config_for(swap, overspill={"host_memory": "600KiB"}))


def check_steps(twins, work, steps):
    """From equal weights, `work` must leave equal gradients and buffers, bit for bit."""
    for step in range(steps):
        for model in twins:
            torch.manual_seed(step)
            work(model)
        assert_same(*map(gradients_of, twins))
        assert_same(*(dict(model.named_buffers()) for model in twins))
        before = flat(twins.plain.parameters())
        twins.step()
        twins.check()
        assert flat(twins.plain.parameters()).dist(before) > ADAM["lr"]
        twins.plain.load_state_dict(twins.model.state_dict())


def check(twins, work, steps=3):
    check_steps(twins, work, steps)
    stats = twins.engine.stats()
    assert stats["disk"]["weight_bytes"] > stats["host"]["weight_bytes"]
    assert stats["disk_read_bytes"] > steps * stats["disk"]["weight_bytes"]


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.core = kind(WIDTH, 96, num_layers=2, bidirectional=True, dropout=0.1)

    def forward(self, x):
        self.core.flatten_parameters()
        return self.core(x.view(3, 2, WIDTH))[0]


class Invert(torch.autograd.Function):
    """Saves only its output, and runs a backward pass for each block inside its own."""

    @staticmethod
    def forward(ctx, x, blocks):
        a, b = x.chunk(2, 0)
        for block in blocks:
            a, b = b, a + block(b).tanh()
        ctx.blocks, output = blocks, torch.cat([a, b])
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx, gradient):
        (a, b), (da, db) = ctx.saved_tensors[0].chunk(2, 0), gradient.chunk(2, 0)
        for block in reversed(ctx.blocks):
            a = a.detach().requires_grad_()
            with torch.enable_grad():
                change = block(a).tanh()
            change.backward(db)
            a, b, da, db = b - change, a, db, da + a.grad
        return torch.cat([da, db]), None


class Product(torch.autograd.Function):
    """Keeps one weight on the context, and saves the other."""

    @staticmethod
    def forward(ctx, x, first, second):
        ctx.first = first
        ctx.save_for_backward(x, second)
        return x @ first @ second

    @staticmethod
    def backward(ctx, gradient):
        x, second = ctx.saved_tensors
        inner = gradient @ second.t()
        return inner @ ctx.first.t(), x.t() @ inner, (x @ ctx.first).t() @ gradient


class Layers(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layers, self.run = nn.ModuleList(mlp(WIDTH, 5)), run

    def forward(self, x):
        return self.run(self.layers, x)


def chain(layers, x, call=lambda layer, x: layer(x)):
    for layer in layers:
        x = call(layer, x).tanh()
    return x


def keep_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


def checkpointed(reentrant, **options):
    call = functools.partial(checkpoint, use_reentrant=reentrant, **options)
    return lambda layers, x: chain([*layers, layers[0]], x.requires_grad_(), call)


def weights(layers):
    return [layer.weight for layer in layers]


WIRINGS = {
    "reversible": lambda layers, x: Invert.apply(x.requires_grad_(), layers),
    "outside-their-module": lambda layers, x: layers[1](x @ layers[3].weight) + layers[0].bias,
    "custom-function": lambda layers, x: Product.apply(layers[0](x), *weights(layers[2:4])),
    "shared": lambda layers, x: chain([layers[i] for i in (0, 1, 0, 2, 1, 0)], x),
    "unused-branch": lambda layers, x: (layers[0](x), layers[1](x), layers[4](x))[1],
    "changing-order": lambda layers, x: chain([layers[i] for i in torch.randperm(5)[:3]], x),
    "all-in-one-operator": lambda layers, x: x @ torch.stack(weights(layers)),
    "foreach": lambda layers, x: layers[0](x) * sum(torch._foreach_norm(weights(layers))),
    "reentrant-checkpoint": checkpointed(True),
    "non-reentrant-checkpoint": checkpointed(False),
    "selective-checkpoint": checkpointed(False, context_fn=keep_products),
    "vmap": lambda layers, x: torch.vmap(functools.partial(chain, layers))(x),
    "jacobian": lambda layers, x: torch.func.jacrev(layers[0])(x[0]) @ layers[1](x[1]),
    "forward-mode": lambda layers, x: torch.func.jvp(layers[0], (x,), (x,))[1],
    "functional-call": lambda layers, x: torch.func.functional_call(
        layers[0], dict(layers[1].named_parameters()), x
    ),
    "einsum-and-index": lambda layers, x: torch.einsum(
        "ab,cb->ac", x, layers[0].weight[[3, 1, 3]] + layers[1].weight.diagonal()
    ),
}


def mixtral(**settings):
    sizes = {"num_local_experts": 4, "num_key_value_heads": 2, **TEXT, **LAYERS, **HEADS}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, output_router_logits=True, **settings))


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 267, "num_layers": 2, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **TEXT, decoder_start_token_id=0))


def vit():
    sizes = {**LAYERS, **HEADS, "intermediate_size": 400, "image_size": 16, "patch_size": 4}
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes))


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [48, 64], "depths": [1, 2]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, layer_type="basic"))


def parametrized():
    first, second, third = mlp(WIDTH)
    normed = parametrizations.weight_norm(first), parametrizations.spectral_norm(second)
    return nn.Sequential(*normed, third)


class Lookup(nn.Embedding):
    """With indices in two dimensions, PyTorch's renorm on a GPU races with itself."""

    def forward(self, x):
        return super().forward(x.argsort().flatten()) * x.view(-1, 1)


def statistics_as_parameters():
    norm = nn.BatchNorm1d(WIDTH)
    norm.running_mean = nn.Parameter(norm.running_mean, requires_grad=False)
    return mlp(WIDTH).insert(1, norm)


MODELS = {
    "gpt2": (gpt2, text_loss),
    "llama": (llama, text_loss),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT, **LAYERS, **HEADS)), text_loss),
    "t5": (t5, text_loss),
    "mixtral": (mixtral, text_loss),
    "mixtral-eager": (lambda: mixtral(experts_implementation="eager"), text_loss),
    "vit": (vit, image_loss),
    "resnet": (resnet, image_loss),
    "lstm": (lambda: Recurrent(nn.LSTM), plain_loss),
    "gru": (lambda: Recurrent(nn.GRU), plain_loss),
    "encoder-layer": (lambda: nn.TransformerEncoderLayer(WIDTH, 4, 200), plain_loss),
    "renormed-embedding": (lambda: Lookup(WIDTH, 300, max_norm=1, padding_idx=0), plain_loss),
    "statistics-as-parameters": (statistics_as_parameters, plain_loss),
    "parametrized": (parametrized, plain_loss),
    **{name: (functools.partial(Layers, run), plain_loss) for name, run in WIRINGS.items()},
}


@pytest.mark.parametrize("name", MODELS)
def test_models(swap, name):
    build, loss = MODELS[name]
    check(twins_on_disk(swap, build), lambda model: loss(model).backward())


@pytest.mark.parametrize("name", [name for name in MODELS if name not in WIRINGS])
def test_built_under_zero_init(swap, name):
    build, loss = MODELS[name]
    config, results = config_for(swap), []
    for enabled in (False, True):
        torch.manual_seed(0)
        with overspill.zero.Init(config_dict_or_path=config, enabled=enabled):
            model = drawn_on_device(build)
        engine = start(model, config)
        torch.manual_seed(0)
        engine.backward(loss(engine))
        engine.step()
        results.append(engine.module_state_dict())
    assert_same(*results)


@pytest.mark.parametrize("name", ["bert", "resnet", "lstm", "encoder-layer", "mixtral"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_between_steps(swap, name, mode):
    build, loss = MODELS[name]
    scores = []

    def work(model):
        with mode():
            scores.append(loss(model.eval()))
        loss(model.train()).backward()

    check(twins_on_disk(swap, build), work, steps=2)
    assert_same(scores[0::2], scores[1::2])


def several_forwards(model):
    (plain_loss(model) * plain_loss(model)).backward()


def several_backwards(model):
    first, second = plain_loss(model), plain_loss(model)
    first.backward(retain_graph=True)
    second.backward()
    first.backward()


def gradient_penalty(model):
    x = rows(model).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()


def gradients_assigned(model):
    parameters = [*model.parameters()]
    gradients = torch.autograd.grad(plain_loss(model), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def autocast(model):
    with torch.autocast(device_of(model).type, torch.bfloat16):
        loss = plain_loss(model) + plain_loss(model)
    loss.backward()


def clipped(model):
    plain_loss(model).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=False)
    assert norm > 0.01
    nn.utils.clip_grad_value_(model.parameters(), 1e-4)


def clipped_together(model):
    plain_loss(model).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True) > 0.01


def edited(model):
    with torch.no_grad():
        model.layers[1].weight[3:9].mul_(2)
        torch._foreach_mul_([*model.parameters()], 0.9)
    model.layers[2].weight.data.clamp_(-0.05, 0.05)
    plain_loss(model).backward()
    model.layers[0].weight.grad[:, ::2] = 0
    model.layers[3].weight.grad.add_(model.layers[4].weight, alpha=0.1)


def reloaded(model):
    state = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: values.flip(0) for name, values in state.items()})
    plain_loss(model).backward()


def hooked(model):
    weight = model.layers[1].weight
    with weight.register_hook(lambda gradient: gradient.flip(0)):
        plain_loss(model).backward(inputs=[weight, model.layers[3].bias])


def swapped_for_an_average(model):
    originals = [p.data for p in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data / 2
    with torch.no_grad():
        score = plain_loss(model)
    for parameter, original in zip(model.parameters(), originals, strict=True):
        parameter.data = original
    (plain_loss(model) * score).backward()


def through_a_vector(model):
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector.roll(1), model.parameters())
    plain_loss(model).backward()


PATTERNS = [several_forwards, several_backwards, gradient_penalty, gradients_assigned, autocast]
PATTERNS += [
    clipped,
    clipped_together,
    edited,
    reloaded,
    hooked,
    swapped_for_an_average,
    through_a_vector,
]


@pytest.mark.parametrize("work", PATTERNS)
def test_patterns(swap, work):
    check(twins_on_disk(swap, lambda: Layers(chain)), work)


def test_two_engines_in_one_graph(swap):
    maker, critic = (twins_on_disk(swap, lambda: Layers(chain)) for _ in range(2))
    critic_of = dict(zip(maker, critic, strict=True))
    check(maker, lambda model: critic_of[model](model(rows(model))).sum().backward())
    assert_same(*map(gradients_of, critic))
    critic.step()
    critic.check()


@pytest.mark.parametrize("whole", [False, True], ids=["blocks", "whole"])
def test_compile(swap, whole):
    torch.compiler.reset()
    twins = twins_on_disk(swap, llama)
    for block in [twins.model] if whole else twins.model.model.layers:
        block.compile(backend="aot_eager")  # inductor would take a minute
    for _ in range(2):
        torch.testing.assert_close(*map(loss_of, twins))
        twins.train(1)


def users_of(weight, node):
    earlier = [each for each, _ in node.next_functions if each]
    own = {node.name() for each in earlier if getattr(each, "variable", None) is weight}
    return own.union(*(users_of(weight, each) for each in earlier))


@pytest.fixture
def wrapped_as_on_a_gpu():
    library = wrap_operators.__wrapped__("AutogradCPU")
    yield
    library._destroy()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "kind", [nn.LSTM, nn.GRU, nn.RNN, functools.partial(nn.RNN, nonlinearity="relu")]
)
def test_cudnn_gets_a_first_weight_with_a_storage(swap, wrapped_as_on_a_gpu, kind, packed):
    def work(model):
        x = rows(model).view(3, 2, WIDTH)
        output = model(nn.utils.rnn.pack_padded_sequence(x, [3, 2]) if packed else x)[0]
        loss = (output.data if packed else output).square().mean()
        if model is twins.model:
            assert users_of(model.weight_ih_l0, loss.grad_fn) == {"CloneBackward0"}
        loss.backward()

    twins = twins_on_disk(swap, lambda: kind(WIDTH, 96, num_layers=2))
    check_steps(twins, work, steps=2)
