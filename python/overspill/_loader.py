"""The loader of `training_data`."""

from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from ._config import Config
from ._distributed import rank


class Loader(DataLoader[Any]):
    """Gives this rank's micro-batches in DeepSpeed's order.

    That order is shuffled once, and again by `data_sampler.set_epoch`. An iterable data set must
    divide itself among the ranks.
    """

    @property
    def data_sampler(self) -> Any:
        return self.sampler


def make_loader(
    data: Dataset[Any],
    config: Config,
    collate: Any,
    batch_size: int | None = None,
    sampler: Sampler[Any] | None = None,
    shuffle: bool = True,
    workers: int = 0,
) -> Loader:
    if sampler is None and not isinstance(data, IterableDataset):
        sampler = DistributedSampler(data, config.ranks, rank(), shuffle)
    return Loader(
        data,
        batch_size or config.micro_batch_size,
        sampler=sampler,
        num_workers=workers,
        collate_fn=collate,
        drop_last=config.drop_last,
    )
