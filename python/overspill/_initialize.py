from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from ._adopt import adopt
from ._config import Config, ConfigSource
from ._distributed import init_distributed, local_rank, world_size
from ._engine import Engine
from ._errors import InputError, UnsupportedError
from ._optimizer import PagedAdam


def _make_optimizer(given: Any, parameters: Any, config: Config) -> PagedAdam | None:
    if given is None:
        return PagedAdam.from_config(parameters, config) if config.has_optimizer else None
    return PagedAdam.from_torch(given(parameters) if callable(given) else given)


def _make_loader(data: Dataset[Any], collate: Any, config: Config) -> DataLoader[Any]:
    """An iterable data set must divide itself among the ranks."""
    indexed = not isinstance(data, IterableDataset)
    sampler: Any = DistributedSampler(data) if indexed and config.ranks > 1 else None
    return DataLoader(
        data,
        config.micro_batch_size,
        shuffle=indexed and sampler is None,
        sampler=sampler,
        collate_fn=collate,
        drop_last=config.drop_last,
    )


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

    The arguments are DeepSpeed's. An optimizer passed here overrides the config's. If the job is
    refused, the model is left as it was.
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

    parameters = model.parameters() if model_parameters is None else model_parameters
    adam = _make_optimizer(optimizer, parameters, parsed)
    if callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
        lr_scheduler = lr_scheduler(adam)
    loader = None
    if training_data is not None:
        loader = _make_loader(training_data, collate_fn, parsed)

    store = adopt(model, adam.group_numbers() if adam else {}, parsed)
    if adam:
        adam.attach(store)
    return Engine(model, store, parsed, adam, lr_scheduler), adam, loader, lr_scheduler
