"""Python values as JSON and tensors, so that reading them back runs no code.

Whatever JSON lacks becomes an object of one member, whose key is its kind.
"""

import argparse
import base64
import collections
import json
import pathlib
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from ._errors import InputError

_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "dict": dict,
}


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _encode(value: Any, where: str, tensors: list[Tensor]) -> Any:
    def items(values: Any) -> list[Any]:
        return [_encode(item, f"{where}[{i}]", tensors) for i, item in enumerate(values)]

    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcSU":
        kind = "array" if isinstance(value, numpy.ndarray) else "scalar"
        return {kind: [value.dtype.str, value.shape, _as_text(value.tobytes())]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, list):
        return items(value)
    if isinstance(value, bytes):
        return {"bytes": _as_text(value)}
    if isinstance(value, pathlib.PurePath):
        return {"path": str(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, argparse.Namespace):
        return {"Namespace": _encode(vars(value), where, tensors)}
    for kind, sequence in _SEQUENCES.items():
        if type(value) is sequence:
            return {kind: items(value)}
    for kind, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            values = [_encode(item, f"{where}[{key!r}]", tensors) for key, item in value.items()]
            return {kind: list(zip(items(value), values, strict=True))}
    raise InputError(
        f"{where} is a {type(value).__qualname__}, which only a pickle could hold; a checkpoint "
        "takes numbers, text, bytes, tensors, arrays, and lists, tuples, sets and dicts of them"
    )


def encode(parts: dict[str, Any]) -> tuple[bytes, list[Tensor]]:
    tensors: list[Tensor] = []
    try:
        encoded = [(name, _encode(part, name, tensors)) for name, part in parts.items()]
    except RecursionError:
        raise InputError("the state to save contains itself, or is nested too deeply") from None
    return json.dumps({"dict": encoded}).encode(), tensors


def _array(parts: list[Any]) -> Any:
    dtype, shape, text = parts
    return numpy.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()


def decode(text: bytes, tensors: list[Tensor]) -> Any:
    makers: dict[str, Callable[[Any], Any]] = {
        **_SEQUENCES,
        "array": _array,
        "scalar": lambda parts: _array(parts)[()],
        "tensor": tensors.__getitem__,
        "bytes": base64.b64decode,
        "path": pathlib.Path,
        "device": torch.device,
        "dtype": {k: v for k, v in vars(torch).items() if isinstance(v, torch.dtype)}.__getitem__,
        "Namespace": lambda members: argparse.Namespace(**members),
    }

    def make(tagged: dict[str, Any]) -> Any:
        ((kind, content),) = tagged.items()
        return _MAPPINGS[kind](dict(content)) if kind in _MAPPINGS else makers[kind](content)

    return json.loads(text, object_hook=make)
