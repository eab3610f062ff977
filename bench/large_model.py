"""Trains a Llama of 2e9 parameters from disk, and checks that the whole process stays under 3 GiB
of anonymous memory. Needs 30 GB free in the folder, or 60 GB with --trainer.
"""

import argparse
import json
import re
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import overspill
import torch
import transformers
from compare import wide_products
from safetensors.torch import save_file

GIB = 2**30
LIMIT_BYTES = 3 * GIB
VOCABULARY = 32_000


class MemoryWatch(threading.Thread):
    """The kernel keeps a peak only of all resident memory, so the anonymous part is sampled."""

    peak_bytes = 0

    def run(self) -> None:
        while True:
            self.peak_bytes = max(self.peak_bytes, status_bytes("RssAnon"))
            time.sleep(0.005)


def status_bytes(name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.M)
    assert found
    return int(found[1]) * 1024


def by_hand(shape: Any, config: dict[str, Any], tokens: torch.Tensor) -> list[float]:
    with overspill.zero.Init(config_dict_or_path=config):
        model = transformers.LlamaForCausalLM(shape)
    engine = overspill.initialize(model=model, config=config)[0]
    batch, losses = tokens[None].to(engine.device), []
    for _ in range(3):
        losses.append(engine.backward(engine(batch, labels=batch).loss).item())
        engine.step()
    return losses


def write_hub_model(shape: Any, folder: Path) -> None:
    """Random weights, a tensor to a file."""
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(shape).state_dict()
    shape.dtype = torch.bfloat16
    shape.save_pretrained(folder)
    files = {name: f"model-{number}.safetensors" for number, name in enumerate(tensors)}
    noise = torch.randn(max(map(torch.numel, tensors.values())) + len(tensors)).bfloat16() / 50
    for start, (name, meta) in enumerate(tensors.items()):
        values = noise[start : start + meta.numel()].view(meta.shape) + (meta.dim() == 1)
        save_file({name: values}, folder / files[name], {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def by_trainer(folder: Path, config: dict[str, Any], tokens: torch.Tensor, resume: bool) -> Any:
    """Two steps and a checkpoint, or a third step from that checkpoint."""
    arguments = transformers.TrainingArguments(
        str(folder / "output"),
        deepspeed=config | {"train_micro_batch_size_per_gpu": "auto"},
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        max_steps=3 if resume else 2,
        save_strategy="no" if resume else "steps",
        logging_steps=1,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hub")
    rows: Any = [{"input_ids": tokens, "labels": tokens}]
    trainer: Any = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    trainer.model_wrapped.close()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder on a fast disk")
    parser.add_argument("--layers", type=int, default=37, help="default: %(default)s")
    parser.add_argument(
        "--trainer",
        action="store_true",
        help="load, train, save and resume through Trainer, in place of zero.Init and a plain loop",
    )
    options = parser.parse_args()

    on_disk = {"device": "nvme", "nvme_path": str(options.folder)}
    zero = {"stage": 3, "offload_param": on_disk, "offload_optimizer": on_disk}
    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}},
        "zero_optimization": zero | {"stage3_gather_16bit_weights_on_model_save": True},
        "overspill": {"host_memory": "512MiB"},
    }
    shape = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=16,
        num_hidden_layers=options.layers,
        use_cache=False,
    )
    wide_products.use_where_needed()
    watch = MemoryWatch(daemon=True)
    watch.start()
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (32,))
    if options.trainer:
        overspill.enable()
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            write_hub_model(shape, Path(scratch, "hub"))
            by_trainer(Path(scratch), config, tokens, resume=False)
            losses = by_trainer(Path(scratch), config, tokens, resume=True)
    else:
        losses = by_hand(shape, config, tokens)
    print(f"losses {losses}; peak anonymous memory {watch.peak_bytes / GIB:.2f} GiB")
    return 0 if watch.peak_bytes < LIMIT_BYTES and losses[2] < losses[1] < losses[0] else 1


if __name__ == "__main__":
    sys.exit(main())
