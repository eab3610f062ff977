"""Building a model without ever holding all of it."""

from contextlib import ContextDecorator

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ._adopt import can_page
from ._config import Config, ConfigSource
from ._errors import InputError
from ._paged import page_in_place
from ._store import Slot, Store, default_device


class Init(ContextDecorator):
    """Within this context, each parameter is paged out as soon as a module registers it.

    Pass the config that `initialize` will get. `module` pages a model that already exists.
    `remote_device` and `pin_memory` are accepted, and the config decides both.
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
    ) -> None:
        self._enabled, self._dtype = enabled, dtype
        self._store: Store | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        if not enabled:
            return
        source = config if config_dict_or_path is None else config_dict_or_path
        if source is None:
            raise InputError("zero.Init needs config_dict_or_path, to know where weights may go")
        self._config = Config(source)
        if module is not None:
            for name, parameter in module.named_parameters():
                self._page(module, name, parameter)

    def _page(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not can_page(parameter):
            return
        if self._store is None or self._store.committed:
            self._store = Store(self._config, default_device())
        dtype = self._config.dtype_for(parameter)
        if self._dtype and parameter.is_floating_point():
            dtype = self._dtype
        slot = Slot(self._store, parameter.shape, dtype)
        if dtype != parameter.dtype:
            slot.built_as = parameter.dtype
        page_in_place(parameter, slot, parameter)

    def __enter__(self) -> "Init":
        if self._enabled:
            self._hooks.append(register_module_parameter_registration_hook(self._page))
        return self

    def __exit__(self, *exception: object) -> None:
        if self._enabled:
            self._hooks.pop().remove()
        # The parameters keep the store alive, and it should end with them.
        if not self._hooks:
            self._store = None
