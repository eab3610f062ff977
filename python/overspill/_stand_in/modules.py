"""What each module of the stand-in for `deepspeed` holds."""

import enum
import functools
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .. import _core, checkpointing, utils, zero
from .._distributed import add_config_arguments, init_distributed, rank, world_size
from .._engine import Engine
from .._errors import announce
from .._export import whole_state
from .._initialize import initialize
from .._optimizer import PagedAdam
from .._paged import PagedTensor
from .._store import default_device
from ..ops import adam
from ..runtime import lr_schedules

VERSION = "0.19.3+overspill"  # the release whose behaviour is followed


@functools.wraps(initialize)
def _initialize(*args: Any, **kwargs: Any) -> Any:
    results = initialize(*args, **kwargs)
    if kwargs.get("dist_init_required") is not False:
        init_distributed()
    engine = results[0]
    work = "training" if engine.optimizer else "running"
    model = type(engine.module).__name__
    announce("Overspill %s is %s %s in place of DeepSpeed", _core.version(), work, model)
    return results


class Init(zero.Init):
    """Callers count on DeepSpeed's to start torch.distributed, even for one rank."""

    def __enter__(self) -> zero.Init:
        if self._enabled:
            init_distributed()
        return super().__enter__()


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class _Accelerator:
    def device_name(self, index: int | None = None) -> str:
        kind = default_device().type
        return kind if index is None or kind == "cpu" else f"{kind}:{index}"

    def current_device_name(self) -> str:
        return str(default_device())

    def communication_backend_name(self) -> str:
        return "nccl" if torch.cuda.is_available() else "gloo"

    def __getattr__(self, name: str) -> Any:
        """The rest, such as `synchronize`, have PyTorch's names."""
        return getattr(torch.get_device_module(default_device().type), name)


def add_attributes() -> None:
    """What TRL reads of DeepSpeed's own objects, to gather weights and to lift its hooks."""
    PagedTensor.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
    PagedAdam.parameter_offload = SimpleNamespace(  # type: ignore[attr-defined]
        module=SimpleNamespace(named_parameters=lambda recurse: [], ds_external_parameters=list),
        forward_hooks=[],
        backward_hooks=[],
        _register_deepspeed_module=lambda module: None,
    )


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("_")}


_ZERO = _public(zero) | {"Init": Init, "ZeroParamStatus": ZeroParamStatus}
_DISTRIBUTED = {"init_distributed": init_distributed}

CONTENTS: dict[str, dict[str, Any]] = {
    "deepspeed": {
        "__version__": VERSION,
        "initialize": _initialize,
        "add_config_arguments": add_config_arguments,
        "DeepSpeedEngine": Engine,
        "get_accelerator": _Accelerator,
        **_DISTRIBUTED,
    },
    "deepspeed.accelerator": {"get_accelerator": _Accelerator},
    "deepspeed.checkpoint": {},
    "deepspeed.checkpoint.utils": {"clone_tensors_for_torch_save": whole_state},
    "deepspeed.checkpointing": _public(checkpointing),
    "deepspeed.comm": {
        **_public(dist),
        **_DISTRIBUTED,
        "get_rank": lambda group=None: rank() if group is None else dist.get_rank(group),
        "get_world_size": lambda group=None: dist.get_world_size(group) if group else world_size(),
    },
    "deepspeed.ops": {},
    "deepspeed.ops.adam": _public(adam),
    "deepspeed.runtime": {},
    "deepspeed.runtime.activation_checkpointing": {},
    "deepspeed.runtime.activation_checkpointing.checkpointing": _public(checkpointing),
    "deepspeed.runtime.engine": {"DeepSpeedEngine": Engine},
    "deepspeed.runtime.lr_schedules": _public(lr_schedules),
    "deepspeed.runtime.zero": _ZERO,
    "deepspeed.runtime.zero.partition_parameters": {
        **_ZERO,
        # Transformers swaps this out and back, to keep DeepSpeed from casting buffers.
        "zero_wrapper_for_fp_tensor_constructor": None,
    },
    "deepspeed.utils": _public(utils),
    "deepspeed.zero": _ZERO,
}
