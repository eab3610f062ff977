"""Builds a Llama of 2e9 parameters under zero.Init, trains it from disk, and checks that the whole
process stays under 3 GiB of anonymous memory. Needs 30 GB free in the folder.

    python bench/large_model.py /mnt/nvme/swap
"""

import argparse
import re
import sys
import threading
import time
from pathlib import Path

import overspill
import torch
import transformers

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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where the swap files go")
    parser.add_argument("--layers", type=int, default=37)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--host-memory", default="512MiB")
    options = parser.parse_args()

    on_disk = {"device": "nvme", "nvme_path": options.folder}
    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}},
        "zero_optimization": {"stage": 3, "offload_param": on_disk, "offload_optimizer": on_disk},
        "overspill": {"host_memory": options.host_memory},
    }
    shape = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=16,
        num_hidden_layers=options.layers,
        use_cache=False,
    )
    watch = MemoryWatch(daemon=True)
    watch.start()
    torch.manual_seed(0)
    with overspill.zero.Init(config_dict_or_path=config):
        model = transformers.LlamaForCausalLM(shape)
    engine = overspill.initialize(model=model, config=config)[0]
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"built {count:.3g} parameters; peak {watch.peak_bytes / GIB:.2f} GiB", flush=True)

    tokens = torch.randint(VOCABULARY, (1, options.tokens), device=engine.device)
    losses = []
    for step in range(options.steps):
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        print(
            f"step {step}: loss {losses[-1]:.3f}; peak {watch.peak_bytes / GIB:.2f} GiB", flush=True
        )
    engine.wait()
    print(f"peak anonymous memory {watch.peak_bytes / GIB:.2f} GiB")
    print(f"peak resident memory, with libraries, {status_bytes('VmHWM') / GIB:.2f} GiB")
    print(f"on disk {engine.stats()['disk']['held_bytes'] / 1e9:.1f} GB")
    return 0 if watch.peak_bytes < LIMIT_BYTES and losses[-1] < losses[0] else 1


if __name__ == "__main__":
    sys.exit(main())
