from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ._adopt import adopt
from ._config import Config, ConfigSource
from ._distributed import init_distributed, local_rank, rank, world_size
from ._engine import Engine
from ._errors import InputError, UnsupportedError
from ._loader import make_loader
from ._monitor import Monitor
from ._optimizer import PagedAdam
from .runtime.lr_schedules import from_section


def _make_optimizer(given: Any, parameters: Any, config: Config) -> PagedAdam | None:
    if given is None:
        return PagedAdam.from_config(parameters, config) if config.has_optimizer else None
    return PagedAdam.from_torch(given(parameters) if callable(given) else given)


def _make_scheduler(given: Any, adam: PagedAdam | None, config: Config) -> Any:
    if given is not None:
        makes_one = isinstance(given, type) or (callable(given) and not hasattr(given, "step"))
        return given(adam) if makes_one else given
    section = config.as_dict().get("scheduler")
    if adam and isinstance(section, dict) and section.get("type"):
        return from_section(adam, section)
    return None


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: object = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: object = None,
    config_params: ConfigSource | None = None,
) -> tuple[Engine, PagedAdam | None, DataLoader[Any] | None, Any]:
    """Pages `model` in place and returns (engine, optimizer, data loader, scheduler).

    The arguments are DeepSpeed's. An optimizer or scheduler passed here overrides the config's. If
    the job is refused, the model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if mpu is not None or mesh_param is not None:
        raise UnsupportedError("model parallelism (mpu, mesh_param) is not supported")
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    source = next((source for source in sources if source is not None), None)
    if source is None:
        raise InputError("initialize needs a config: a dict, or the path of a JSON file")
    if world_size() > 1 or dist_init_required:
        init_distributed(distributed_port=distributed_port)
    if hasattr(args, "local_rank"):
        args.local_rank = local_rank()
    parsed = Config(source)
    parsed.check_filled()

    parameters = model.parameters() if model_parameters is None else model_parameters
    adam = _make_optimizer(optimizer, parameters, parsed)
    scheduler = _make_scheduler(lr_scheduler, adam, parsed)
    loader = None if training_data is None else make_loader(training_data, parsed, collate_fn)
    monitor = Monitor(parsed.as_dict() if adam else {}, rank())

    store = adopt(model, adam.group_numbers() if adam else {}, parsed)
    if adam:
        adam.attach(store)
    engine = Engine(model, store, parsed, adam, scheduler, monitor)
    engine.training_dataloader, engine.collate_fn = loader, collate_fn
    return engine, adam, loader, scheduler
