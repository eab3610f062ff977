"""Recurrent layers on a GPU, where cuDNN wants all of a layer's weights in one buffer."""

import functools
import types
from typing import Any

import torch
from torch import nn

from ._paged import PagedTensor

aten = torch.ops.aten


def _run_with_a_plain_first_weight(operator: Any, place: int, *args: Any) -> Any:
    """PyTorch looks for the buffer in the first weight's storage, without dispatch."""
    first, *rest = args[place]
    if isinstance(first, PagedTensor):
        args = (*args[:place], [first.clone(), *rest], *args[place + 1 :])
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


@functools.cache
def wrap_operators(dispatch_key: str) -> torch.library.Library:
    """They stay wrapped as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    for kind in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
        for operator in (kind.input, kind.data):
            place = [argument.name for argument in operator._schema.arguments].index("params")
            kernel = functools.partial(_run_with_a_plain_first_weight, operator, place)
            library.impl(operator, kernel, dispatch_key)
    return library


def keep_weights_apart(module: nn.Module, device: torch.device) -> None:
    """An RNN would move its weights into the buffer. cuDNN copies them if it has not."""
    if isinstance(module, nn.RNNBase):
        # Does nothing, and a pickle of the model loads without Overspill.
        vars(module)["flatten_parameters"] = types.NoneType
        if device.type == "cuda":
            wrap_operators("AutogradCUDA")
