"""bf16 matrix products through fp32, for every engine alike, on a CPU that has none of its own.

There PyTorch falls back on plain loops, and a backward pass of the main model takes minutes.
"""

import functools

import torch

TILE = 2048  # bounds the fp32 copies, which count in peak RAM
_operators = torch.library.Library("aten", "IMPL")


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    result = left.new_empty(left.shape[0], right.shape[1])
    if left.dtype != torch.bfloat16:
        return torch.mm(left, right, out=result)
    for rows, result_rows in zip(left.split(TILE), result.split(TILE), strict=True):
        parts = [part.float() for part in rows.split(TILE, 1)]
        for columns, tile in zip(right.split(TILE, 1), result_rows.split(TILE, 1), strict=True):
            terms = map(torch.mm, parts, (part.float() for part in columns.split(TILE)))
            tile.copy_(functools.reduce(torch.Tensor.add_, terms))
    return result


def biased_product(
    bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    return product(left, right).mul_(alpha).add_(bias, alpha=beta)


@functools.cache
def use_where_needed() -> None:
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        _operators.impl("mm", product, "CPU")
        _operators.impl("addmm", biased_product, "CPU")
