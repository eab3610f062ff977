"""Building and editing a model without ever holding all of it."""

from contextlib import ContextDecorator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ._adopt import can_page
from ._config import Config, ConfigSource
from ._errors import UnsupportedError
from ._gathered import GatheredParameters
from ._paged import page_in_place
from ._progress import late_bar
from ._recurrent import keep_weights_apart
from ._store import Slot, Store, default_device

__all__ = [
    "GatheredParameters",
    "Init",
    "register_external_parameter",
    "unregister_external_parameter",
]


def register_external_parameter(module: nn.Module, parameter: torch.Tensor) -> None:
    """Needless: a weight is fetched wherever it is used."""


unregister_external_parameter = register_external_parameter


class Init(ContextDecorator):
    """Within this context, each parameter is paged out as soon as a module registers it.

    Pass the config that `initialize` will get. `module` pages a model that already exists.
    With no config, weights wait in `remote_device`: "cpu", or by default the device. The other
    arguments are DeepSpeed's, and needless.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        *,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        remote_device: str | None = None,
        pin_memory: bool = False,
        mem_efficient_linear: bool = True,
        data_parallel_group: torch.distributed.ProcessGroup | None = None,
        mpu: object = None,
    ) -> None:
        self._enabled, self._dtype = enabled, dtype
        self._store: Store | None = None
        self._bar: Any = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        if not enabled:
            return
        source = config if config_dict_or_path is None else config_dict_or_path
        if source is None:
            offload = {"device": remote_device if remote_device in ("cpu", "nvme") else "none"}
            source = {"zero_optimization": {"stage": 3, "offload_param": offload}}
        if mpu is not None or data_parallel_group not in (None, torch.distributed.group.WORLD):
            raise UnsupportedError("model parallelism (mpu, data_parallel_group) is not supported")
        self._config = Config(source)
        for owner in () if module is None else module.modules():
            for name, parameter in owner.named_parameters(recurse=False):
                self._page(owner, name, parameter)

    def _page(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not (can_page(parameter) or vars(parameter).pop("is_twin", False)):
            return
        if self._store is None or self._store.committed:
            self._store = Store(self._config, default_device())
        self._store.building = bool(self._hooks)
        dtype = self._config.dtype_for(parameter)
        if self._dtype and parameter.is_floating_point():
            dtype = self._dtype
        slot = Slot(self._store, parameter.shape, dtype)
        if dtype != parameter.dtype:
            slot.built_as = parameter.dtype
        page_in_place(parameter, slot, parameter)
        keep_weights_apart(module, self._store.device)
        if self._bar is not None:
            self._bar.update(parameter.numel())

    def __enter__(self) -> "Init":
        if self._enabled:
            if not self._hooks:
                self._bar = late_bar("building the model", unit=" parameters", unit_scale=True)
            self._hooks.append(register_module_parameter_registration_hook(self._page))
        return self

    def __exit__(self, *exception: object) -> None:
        if self._enabled:
            self._hooks.pop().remove()
        # The parameters keep the store alive, and it should end with them.
        if not self._hooks:
            if self._store:
                self._store.building = False
            self._store = None
            if self._bar is not None:
                self._bar.close()
