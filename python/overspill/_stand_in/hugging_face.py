"""The few places where Hugging Face's libraries need more than DeepSpeed's API."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .._distributed import init_distributed, rank, world_size
from .._export import adapter_state, whole_state
from .._gathered import GatheredTensor
from .._paged import PagedTensor
from .._spill import SpillCopies


def _adapt_state(module: ModuleType) -> None:
    """Accelerate sees ranks only on GPUs under torchrun. Otherwise each would think it is alone,
    and all would train on the same rows."""
    choose = module.PartialState._prepare_backend

    def choose_with_ranks(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        if world_size() > 1 and os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            if "LOCAL_RANK" not in os.environ:
                init_distributed()
            cpu = cpu or not torch.cuda.is_available()
        return choose(self, cpu, *args, **kwargs)

    module.PartialState._prepare_backend = choose_with_ranks


def _streaming(save: Callable[..., Any], adapted: bool) -> Callable[..., Any]:
    """`save_pretrained` wants the whole model in memory, so give it memory that is on disk."""

    _, *names = inspect.signature(save).parameters

    @functools.wraps(save)
    def save_paged(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        paged = [p for p in model.parameters() if isinstance(p, PagedTensor)]
        if not paged:
            return save(model, *args, **kwargs)
        store = paged[0]._source.slot.store
        # By name, so that `state_dict` is found wherever it was given.
        kwargs |= dict(zip(names, args, strict=False))
        state = kwargs.get("state_dict")
        if state is None:
            # Accelerate gives rank 0 the whole state, and the others None.
            if "state_dict" in kwargs and rank() > 0:
                return None
            state = adapter_state(model) if adapted else model.state_dict()
        # A rank that has the whole weights may be saving alone.
        whole = store.config.stage < 3 or any(isinstance(p, GatheredTensor) for p in paged)
        together = not whole and any(isinstance(v, PagedTensor) for v in state.values())
        try:
            if together and rank() > 0:
                return None
            kwargs["state_dict"] = whole_state(state)
            with SpillCopies(store.swap_folder()):
                return save(model, **kwargs)
        finally:
            if together:
                store.sync()

    return save_paged


def _adapt_accelerator(module: ModuleType) -> None:
    """With offload, Accelerate would turn any optimizer into Adam, even SGD."""
    vars(module)["map_pytorch_optim_to_deepspeed"] = lambda optimizer: optimizer


def _adapt_models(module: ModuleType) -> None:
    model = module.PreTrainedModel
    model.save_pretrained = _streaming(model.save_pretrained, adapted=False)


def _adapt_peft(module: ModuleType) -> None:
    model = module.PeftModel
    model.save_pretrained = _streaming(model.save_pretrained, adapted=True)


ADAPTERS: dict[str, Callable[[ModuleType], None]] = {
    "accelerate.accelerator": _adapt_accelerator,
    "accelerate.state": _adapt_state,
    "transformers.modeling_utils": _adapt_models,
    "peft.peft_model": _adapt_peft,
}


def catch_up() -> None:
    """Adapts what is imported already, and adds what it left out for want of DeepSpeed."""
    for name, adapt in ADAPTERS.items():
        if name in sys.modules:
            adapt(sys.modules[name])
    if "accelerate.utils" in sys.modules:
        source = importlib.import_module("accelerate.utils.deepspeed")
        own = {
            name: value
            for name, value in vars(source).items()
            if getattr(value, "__module__", None) == source.__name__
        }
        for name in ("accelerate.utils", "accelerate.accelerator", "transformers.trainer"):
            if name in sys.modules:
                vars(sys.modules[name]).update(own | vars(sys.modules[name]))
    integration = sys.modules.get("transformers.integrations.deepspeed")
    if integration and integration.DeepSpeedConfig is object:
        importlib.reload(integration)
