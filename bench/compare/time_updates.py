"""One optimizer's process: updates as an `Update` says, and writes its figures as JSON."""

import importlib
import json
import statistics
import sys
import timeit
from pathlib import Path

import torch

from .jobs import Update


def measure(job: Update) -> dict[str, float]:
    values = torch.randn(job.elements)
    masters = [torch.nn.Parameter(values.clone()) for _ in range(job.tensors)]
    gradients = [values.clone() for _ in masters]
    for master, gradient in zip(masters, gradients, strict=True):
        master.grad = gradient
    narrow = [(values.bfloat16(), values.bfloat16()) for _ in masters if job.casts]
    if job.engine == "torch":
        optimizer = torch.optim.AdamW(masters, weight_decay=0.01, fused=True)
    else:
        adam = importlib.import_module(f"{job.engine}.ops.adam")
        optimizer = adam.DeepSpeedCPUAdam(masters, weight_decay=0.01)

    @torch.no_grad()
    def update() -> None:
        for i, (_, gradient) in enumerate(narrow):
            gradients[i].copy_(gradient).mul_(0.5)
        optimizer.step()
        for i, (weight, _) in enumerate(narrow):
            weight.copy_(masters[i])

    seconds = statistics.median(timeit.repeat(update, number=1, repeat=11)[2:])
    return {"seconds": seconds, "parameters": job.tensors * job.elements}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(Update(*json.loads(sys.argv[1])))))
