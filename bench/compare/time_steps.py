"""One engine's process: trains as a `Step` says, and writes its figures as JSON.

An interval runs from one `step()` to the next, so it holds exactly one update, deferred or not.
"""

import contextlib
import copy
import importlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from . import wide_products
from .jobs import FULL_WIDTH, Step, vocabulary

ADAM: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}


def make_config(job: Step, folder: Path) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": job.accumulate,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": job.offload != "none"},
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": zero,
    }
    for part in ("offload_param", "offload_optimizer"):
        zero[part] = {"device": job.offload, "nvme_path": str(folder), "pin_memory": True}
    if job.engine == "overspill":
        config["overspill"] = {
            "state": job.state,
            "host_memory": job.host_bytes or "auto",
            "device_memory": job.device_bytes or "auto",
        }
    elif job.offload == "nvme":
        # The leanest settings found that run: with its defaults DeepSpeed runs out of swap buffers.
        unit = int(1e7 * (job.width / FULL_WIDTH) ** 2)
        for key in ("sub_group_size", "reduce_bucket_size", "stage3_prefetch_bucket_size"):
            zero[key] = 5 * unit
        zero["stage3_max_live_parameters"] = zero["stage3_max_reuse_distance"] = 10 * unit
        zero["offload_param"] |= {"max_in_cpu": 0, "buffer_size": 7 * unit, "buffer_count": 14}
        config["aio"] = {
            "block_size": 4 << 20,
            "queue_depth": 16,
            "intra_op_parallelism": torch.get_num_threads(),
        }
    return config


def build_llama(job: Step) -> Any:
    shape: dict[str, Any] = {
        "vocab_size": vocabulary(job),
        "hidden_size": job.width,
        "intermediate_size": job.width * 11 // 4,
        "num_hidden_layers": job.layers,
        "num_attention_heads": job.width // (64 if job.width % 128 else 128),
        "use_cache": False,
    }
    return LlamaForCausalLM(LlamaConfig(**shape))


def add_adapters(job: Step, model: Any) -> Any:
    if not job.lora:
        return model
    peft = importlib.import_module("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))


class Plain:
    """PyTorch alone, behind an engine's methods."""

    device = "cpu"

    def __init__(self, module: Any, updates: bool) -> None:
        self.module, self.updates = module, updates
        self.weights = [p for p in self.module.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, fused=True, **ADAM)

    def __call__(self, **batch: torch.Tensor) -> Any:
        return self.module(**batch)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        if self.updates:
            torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
            self.optimizer.step()
        self.optimizer.zero_grad()


def open_engine(job: Step, folder: Path) -> Any:
    if job.offload != "none":
        wide_products.use_where_needed()
    if job.engine in ("torch", "passes"):
        torch.set_default_dtype(torch.float32 if job.offload == "none" else torch.bfloat16)
        return Plain(add_adapters(job, build_llama(job)), updates=job.engine == "torch")
    library = importlib.import_module(job.engine)
    if job.engine == "deepspeed":
        library.init_distributed(init_method=(folder / "ranks").as_uri(), rank=0, world_size=1)
    config = make_config(job, folder)
    paged = job.offload != "none"
    with library.zero.Init(config_dict_or_path=config) if paged else contextlib.nullcontext():
        model = build_llama(job)
    model = add_adapters(job, model)
    trained = [p for p in model.parameters() if p.requires_grad]
    return library.initialize(model=model, model_parameters=trained, config=config)[0]


def proc_number(file: str, field: str) -> int:
    return int(Path("/proc/self", file).read_text().split(f"\n{field}:")[1].split()[0])


def counters() -> dict[str, float]:
    read, written = proc_number("io", "read_bytes"), proc_number("io", "write_bytes")
    traffic = {"read_bytes": read, "written_bytes": written, "disk_bytes": read + written}
    return {"cpu_seconds": time.process_time(), **traffic}


def train_step(engine: Any, job: Step) -> tuple[float, float]:
    """Returns how long it took, and how much of that was backward passes."""
    start, backward_seconds = time.perf_counter(), 0.0
    for _ in range(job.accumulate):
        tokens = torch.randint(vocabulary(job), (1, job.tokens), device=engine.device)
        loss = engine(input_ids=tokens, labels=tokens).loss
        backward_seconds -= time.perf_counter()
        engine.backward(loss)
        backward_seconds += time.perf_counter()
        engine.step()
    if not loss.isfinite():
        sys.exit("the loss is not finite, so updates may have been skipped")
    return time.perf_counter() - start, backward_seconds


def time_steps(engine: Any, job: Step) -> dict[str, float]:
    before = counters()
    times = [train_step(engine, job) for _ in range(job.steps)]
    return {name: (now - before[name]) / job.steps for name, now in counters().items()} | {
        "seconds": statistics.median(whole for whole, _ in times),
        "backward_seconds": statistics.median(backward for _, backward in times),
    }


def time_passes(engine: Any, job: Step) -> dict[str, float]:
    """Of one micro-batch, at once: a shared CPU's speed drifts by half within minutes."""
    plain = Plain(copy.deepcopy(engine.module), updates=False)
    engine.close()
    job = job._replace(accumulate=1, steps=3)
    train_step(plain, job)
    return {f"passes_{name}": value for name, value in time_steps(plain, job).items()}


def measure(job: Step, folder: Path) -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device("meta"):
        sizes = [p.numel() for p in build_llama(job).parameters()]
    figures: dict[str, float] = {"parameters": sum(sizes), "tensors": len(sizes)}

    start = time.perf_counter()
    engine = open_engine(job, folder)
    # The first update starts from zero moments, so the second is the first full one.
    for _ in range(2):
        train_step(engine, job)
    if job.engine == "overspill":
        engine.wait()
    figures["startup_seconds"] = time.perf_counter() - start
    if job.engine == "overspill":
        train_step(engine, job)  # leaves an update under way again
        figures["host_peak_bytes"] = engine.stats()["host"]["peak_bytes"]
        figures["file_bytes"] = engine.stats()["disk"]["held_bytes"]
    for _ in range(4 if job.wanted_seconds else 0):
        factor = min(8, job.wanted_seconds / train_step(engine, job)[0])
        job = job._replace(tokens=32 * max(1, round(job.tokens * factor / 32)))

    figures |= time_steps(engine, job) | {"tokens": job.tokens}
    # Not getrusage, whose peak includes that of the process which started this one.
    figures["ram_bytes"] = 1024 * proc_number("status", "VmHWM")
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        figures["gpu_bytes"] = total - free
    return figures | (time_passes(engine, job) if job.then_passes else {})


if __name__ == "__main__":
    output = Path(sys.argv[2])
    output.write_text(json.dumps(measure(Step(*json.loads(sys.argv[1])), output.parent)))
