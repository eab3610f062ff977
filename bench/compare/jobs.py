"""The work that is timed, described alike for every engine."""

import math
from typing import NamedTuple

FULL_WIDTH, FULL_VOCABULARY = 2048, 32000
# In units of the width squared: both embeddings, and one layer.
EMBEDDINGS, LAYER = 2 * FULL_VOCABULARY / FULL_WIDTH, 4 + 3 * 2.75
LEAST_LAYERS = 8


class Step(NamedTuple):
    """Training steps of a Llama."""

    engine: str  # overspill, deepspeed, torch, or passes: PyTorch with no update
    width: int
    layers: int
    offload: str = "nvme"  # with none, the model is fp32
    tokens: int = 32
    accumulate: int = 1
    lora: bool = False
    state: str = "exact"
    host_bytes: int = 0
    device_bytes: int = 0
    steps: int = 3
    wanted_seconds: float = 0  # choose `tokens` so that a step takes this long
    then_passes: bool = False  # also time the model's passes in plain PyTorch, for the limit


class Update(NamedTuple):
    """Updates by a stand-alone optimizer."""

    engine: str  # overspill, deepspeed or torch
    tensors: int
    elements: int
    casts: bool = False  # from bf16 gradients, scaled, to bf16 weights


def llama(parameters: float, depth: int = 1) -> Step:
    """Overspill on about that many parameters. `depth` multiplies the layers, and narrows them."""
    width = min(FULL_WIDTH, math.sqrt(parameters / (EMBEDDINGS + LEAST_LAYERS * LAYER)))
    layers = depth * (parameters / width**2 - EMBEDDINGS) / LAYER
    width = max(64, 64 * round(math.sqrt(parameters / (EMBEDDINGS + layers * LAYER)) / 64))
    return Step("overspill", width, max(1, round((parameters / width**2 - EMBEDDINGS) / LAYER)))


def vocabulary(job: Step) -> int:
    return FULL_VOCABULARY * job.width // FULL_WIDTH
