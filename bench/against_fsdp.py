"""Times a training step of one Llama under Overspill and under PyTorch's FSDP2 with CPU offload.

Both compute in bf16 and keep weights and fp32 AdamW state in host memory. Prints JSON.
"""

import argparse
import gc
import json
import time
from collections.abc import Callable
from typing import Any

import overspill
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 32000
ADAM: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
WARM_UP_STEPS = 2


def build_llama(width: int, layers: int) -> Any:
    """In host memory, but initialised on the GPU, which is many times faster."""
    torch.manual_seed(0)
    shape: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": width * 8 // 3 // 64 * 64,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "use_cache": False,
    }
    with torch.device(DEVICE):
        model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    # Overspill's masters start from the bf16 weights, so FSDP2's must, for the losses to compare.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    model.cpu()
    torch.cuda.empty_cache()
    return model


def offloaded(model: torch.nn.Module, **budgets: str) -> overspill.Engine:
    on_host = {"device": "cpu"}
    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": ADAM},
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 3, "offload_param": on_host, "offload_optimizer": on_host},
        "overspill": budgets,
    }
    return overspill.initialize(model=model, config=config)[0]


def train_step(model: torch.nn.Module, optimizer: Any, tokens: torch.Tensor) -> float:
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.detach())


def time_steps(
    model: torch.nn.Module, optimizer: Any, drain: Callable[[], None], arguments: argparse.Namespace
) -> dict[str, float]:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (1, arguments.tokens), generator=generator).to(DEVICE)

    def run(steps: int) -> list[float]:
        losses = [train_step(model, optimizer, tokens) for _ in range(steps)]
        drain()
        torch.get_device_module(DEVICE).synchronize()
        return losses

    first_loss = run(WARM_UP_STEPS)[0]
    start = time.perf_counter()
    last_loss = run(arguments.steps)[-1]
    seconds = (time.perf_counter() - start) / arguments.steps
    figures = {"seconds": seconds, "first_loss": first_loss, "last_loss": last_loss}
    if DEVICE == "cuda":
        free, total = torch.cuda.mem_get_info()
        figures["gpu_bytes"] = total - free
    return figures


def time_overspill(arguments: argparse.Namespace) -> dict[str, float]:
    model = build_llama(arguments.width, arguments.layers)
    engine = offloaded(model, device_memory=arguments.device_memory)
    figures = time_steps(engine, engine.optimizer, engine.wait, arguments)
    engine.close()
    return figures


def time_fsdp(arguments: argparse.Namespace) -> dict[str, float]:
    model = build_llama(arguments.width, arguments.layers)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    store = dist.HashStore()
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    mesh = init_device_mesh(DEVICE, (1,))
    for module in (*model.model.layers, model):
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16),
            offload_policy=CPUOffloadPolicy(pin_memory=DEVICE == "cuda"),
        )
    # The fused kernel is PyTorch's fastest on a CPU.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)
    figures = time_steps(model, optimizer, lambda: None, arguments)
    dist.destroy_process_group()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 64")
    parser.add_argument("--layers", type=int, default=18, help="the defaults give 1e9 parameters")
    parser.add_argument("--tokens", type=int, default=1024, help="in a batch")
    parser.add_argument("--steps", type=int, default=5, help="to time, after a warm-up")
    parser.add_argument("--device-memory", default="512MiB", help="small, so that little is cached")
    arguments = parser.parse_args()
    ours = time_overspill(arguments)
    gc.collect()
    theirs = time_fsdp(arguments)
    report = {"device": DEVICE, "overspill": ours, "fsdp2": theirs}
    print(json.dumps(report | {"speedup": theirs["seconds"] / ours["seconds"]}, indent=2))


if __name__ == "__main__":
    main()
