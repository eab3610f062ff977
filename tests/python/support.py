"""Tiny models, configs that put them on disk, and the plain PyTorch that they must match."""

import copy
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import overspill
import torch
import transformers
from overspill.utils import safe_get_full_fp32_param
from torch import Tensor, nn

# More threads only slow such small models down.
torch.set_num_threads(1)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MIB = 2**20
VOCABULARY = 1031
ADAM = {"lr": 2e-3, "betas": (0.9, 0.95), "eps": 1e-6, "weight_decay": 0.5}
LOSS_SCALE = 64
PRECISIONS = {
    torch.float32: {},
    torch.bfloat16: {"bf16": {"enabled": True}},
    torch.float16: {"fp16": {"enabled": True, "loss_scale": LOSS_SCALE}},
}


def config_for(
    swap: Path,
    dtype: torch.dtype = torch.float32,
    weights: str = "nvme",
    state: str = "nvme",
    stage: int = 3,
    **sections: Any,
) -> dict[str, Any]:
    """By default, with a budget that holds little more than the staging buffers."""
    return {
        "optimizer": {"type": "AdamW", "params": ADAM},
        "gradient_clipping": 0,
        "zero_optimization": {
            "stage": stage,
            "offload_param": {"device": weights, "nvme_path": swap},
            "offload_optimizer": {"device": state, "nvme_path": swap},
        },
        "overspill": {"host_memory": "640KiB"},
        **PRECISIONS[dtype],
        **sections,
    }


def with_least_device_memory(model: nn.Module, config: Any) -> Any:
    """By default a GPU would cache all of a tiny model, however little the host may hold."""
    budgets = config.get("overspill", {}) if isinstance(config, dict) else {}
    if "host_memory" not in budgets or "device_memory" in budgets:
        return config
    try:
        start(model, config | {"overspill": budgets | {"device_memory": 1}})
    except overspill.BudgetError as refusal:
        least = re.search(r"needs at least (\S+)", str(refusal))[1]
        return config | {"overspill": budgets | {"device_memory": least}}
    raise AssertionError("one byte of device memory was enough")


def start(model: nn.Module, config: Any, **arguments: Any) -> overspill.Engine:
    if DEVICE == "cuda":
        config = with_least_device_memory(model, config)
    return overspill.initialize(model=model, config=config, **arguments)[0]


def llama() -> nn.Module:
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 267, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, **shape, **heads)
    )


def gpt2() -> nn.Module:
    torch.manual_seed(0)
    shape = {"n_embd": 72, "n_layer": 2, "n_head": 4, "n_positions": 32}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **dropout, **tokens))


def mlp(width: int = 200, depth: int = 3) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def drawn_on_device(build: Callable[[], nn.Module]) -> nn.Module:
    """zero.Init takes its random numbers from the device's generator."""
    with torch.device(DEVICE):
        return build()


def batch_for(model: nn.Module, seed: int = 0) -> Tensor:
    """Tokens for a language model, and rows of numbers for any other."""
    first, generator = next(model.parameters()), torch.Generator().manual_seed(seed)
    if hasattr(model, "generate"):
        return torch.randint(VOCABULARY, (2, 12), generator=generator).to(first.device)
    return torch.randn(4, first.shape[-1], generator=generator).to(first.device, first.dtype)


def loss_of(model: nn.Module, seed: int = 0) -> Tensor:
    batch = batch_for(model, seed)
    if hasattr(model, "generate"):
        logits = model(batch).logits[:, :-1].flatten(0, 1)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return nn.functional.cross_entropy(logits, batch[:, 1:].flatten())
    output = model(batch)
    return (output[0] if isinstance(output, tuple) else output).float().square().mean()


def train(engine: overspill.Engine, micro_batches: int = 1) -> None:
    for _ in range(micro_batches):
        engine.backward(loss_of(engine, engine.micro_steps))
        engine.step()


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().to("cpu", copy=True).flatten() for tensor in tensors])


def weights_of(model: nn.Module) -> Tensor:
    return flat(model.parameters())


def masters_of(model: nn.Module) -> Tensor:
    return flat(map(safe_get_full_fp32_param, model.parameters()))


def assert_same(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


class Twins:
    """An engine, and a plain copy of its model under torch's AdamW."""

    def __init__(self, model: nn.Module, config: Any, **arguments: Any) -> None:
        self.plain, self.model = copy.deepcopy(model), model
        self.engine = start(model, config, **arguments)
        self.plain.to(self.engine.device)
        self.adam = torch.optim.AdamW(self.plain.parameters(), **ADAM)

    def __iter__(self) -> Any:
        return iter((self.model, self.plain))

    def backward(self) -> None:
        for model in self:
            loss_of(model, self.engine.micro_steps).backward()

    def step(self) -> None:
        self.engine.step()
        self.adam.step()
        self.adam.zero_grad()

    def check(self) -> None:
        """A hundredth of one step's movement is allowed."""
        torch.testing.assert_close(*map(weights_of, self), rtol=0, atol=ADAM["lr"] / 100)

    def train(self, steps: int = 2) -> None:
        for _ in range(steps):
            self.backward()
            self.step()
        self.check()


def process_figure(file: str, name: str) -> int:
    return int(re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.M)[1])


def thread_count() -> int:
    """Without io_uring's, which the kernel starts and ends as it likes."""
    names = Path("/proc/self/task").glob("*/comm")
    return sum(not name.read_text().startswith("iou-") for name in names)


def spawn(swap: Path, script: str) -> subprocess.Popen[str]:
    """Runs a script that sees this module's names and `swap`."""
    preamble = f"from support import *\nswap = Path({str(swap)!r})\n"
    command = [sys.executable, "-c", preamble + script]
    return subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True)
