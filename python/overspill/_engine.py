"""The model wrapper that `initialize` returns, with DeepSpeed's loop methods."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, Sampler

from . import _checkpoint, _core, _export
from ._activations import paging_checkpoints
from ._config import Config
from ._distributed import local_rank, rank
from ._errors import InputError
from ._loader import Loader, make_loader
from ._monitor import Monitor
from ._optimizer import PagedAdam
from ._paged import check_held
from ._store import Store


class Engine(nn.Module):
    """Call it as the model, then `backward(loss)` and `step()` once for each micro-batch."""

    training_dataloader: Loader | None = None

    def __init__(
        self,
        module: nn.Module,
        store: Store,
        config: Config,
        optimizer: PagedAdam | None,
        lr_scheduler: Any,
        monitor: Monitor,
    ) -> None:
        super().__init__()
        self.module = module
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.config = config.as_dict()
        self.collate_fn: Any = None
        self.device = store.device
        self.global_rank, self.local_rank, self.world_size = rank(), local_rank(), config.ranks
        self.micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self._store, self._config, self._monitor = store, config, monitor
        self._forced_boundary: bool | None = None
        self._step_applied = False
        self._batch_start = 0  # micro_steps when the batch size was last set
        self._scheduled_iteration: int | None = None
        if optimizer:
            optimizer.after_step = weakref.WeakMethod(self._count_step)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    # ---- The loop ----

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.auto_cast and self.fp16_enabled():
            args, kwargs = tree_map_only(
                Tensor, lambda x: x.half() if x.is_floating_point() else x, (args, kwargs)
            )
        with (
            self._explaining_memory(),
            self._monitor.watching(self),
            paging_checkpoints(self._store),
        ):
            output = self.module(*args, **kwargs)
        self._store.calm = None  # the pass has waited for the update
        return output

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            held_gib = self.stats()["device"]["held_bytes"] / 2**30
            error.args = (
                f"{error} Overspill holds {held_gib:.2f} GiB of this GPU: set a lower "
                "overspill.device_memory in the config to leave more for activations.",
            )
            raise

    def _trainer(self) -> PagedAdam:
        if self.optimizer is None:
            raise InputError(
                'training needs an "optimizer" section in the config, or an optimizer passed to '
                "overspill.initialize"
            )
        return self.optimizer

    def scale(self, loss: Tensor, scale_wrt_gas: bool = True) -> Tensor:
        """The loss to call `.backward()` on: averaged over micro-batches, and scaled for fp16."""
        store, loss_scale = self._store, self._trainer().loss_scale
        self._trainer().scale_was_called = True
        passes = self._config.accumulation_steps if scale_wrt_gas else 1
        scaled = (loss / passes if scale_wrt_gas else loss).float() * loss_scale

        def unmark() -> None:
            store.backward_factor = None

        def mark(gradient: Tensor) -> None:
            store.backward_factor = loss_scale / passes
            torch.autograd.Variable._execution_engine.queue_callback(unmark)

        if scaled.requires_grad:
            scaled.register_hook(mark)
        return scaled

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Returns the loss divided by the accumulation steps, unless `scale_wrt_gas` is false."""
        self._store.backward_is_ours = True
        try:
            with self._explaining_memory(), self._monitor.watching(self):
                self.scale(loss, scale_wrt_gas).backward(retain_graph=retain_graph)
        finally:
            self._store.backward_is_ours, self._store.backward_factor = False, None
        self._store.sync()
        if scale_wrt_gas:
            loss = loss / self._config.accumulation_steps
        self._monitor.note_loss(loss)
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch, and updates the weights if it was the last of its batch."""
        optimizer = self._trainer()
        self._step_applied = False
        if self.is_gradient_accumulation_boundary():
            optimizer.micro_batches = self._config.accumulation_steps
            try:
                optimizer.step()
            finally:
                optimizer.micro_batches = None
            if self._step_applied and self.lr_scheduler is not None:
                self._step_scheduler(lr_kwargs or {})
        self.micro_steps += 1

    def _count_step(self) -> None:
        """After each step of the optimizer, whoever has called it."""
        optimizer = self._trainer()
        applied = self._step_applied = not optimizer.overflow
        if optimizer.gradient_norm == 0:
            check_held(self.module.named_parameters(), self._store)
        if optimizer.micro_batches is None and applied:
            self._check_schedule_moves()
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self.skipped_steps += not applied
        self._monitor.end_step(self)

    def _check_schedule_moves(self) -> None:
        """DeepSpeed's schedules start at a rate of 0, where one that is forgotten would stay."""
        iteration = getattr(self.lr_scheduler, "last_batch_iteration", None)
        if iteration is not None and iteration == self._scheduled_iteration:
            warnings.warn(
                "the scheduler has not moved: after optimizer.step(), call its step() too, or call "
                "engine.step() in place of both",
                stacklevel=4,
            )
        self._scheduled_iteration = iteration

    def _step_scheduler(self, arguments: dict[str, Any]) -> None:
        # A torch scheduler warns unless the optimizer that it was made for has stepped, and
        # Accelerate swaps that one for another over the same groups.
        if made_for := getattr(self.lr_scheduler, "optimizer", None):
            made_for._opt_called = True
        self.lr_scheduler.step(**arguments)

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._forced_boundary is not None:
            return self._forced_boundary
        return (self.micro_steps - self._batch_start + 1) % self._config.accumulation_steps == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Overrides the count of micro-batches, until it is called again."""
        self._forced_boundary = is_boundary

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Changes nothing: gradients cross ranks as rarely as the stage allows."""
        return contextlib.nullcontext()

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the accumulation steps to suit."""
        each = self._config.micro_batch_size * self.world_size
        if train_batch_size < 1 or train_batch_size % each:
            raise InputError(
                f"train_batch_size is {train_batch_size}, but must be a positive multiple of the "
                f"micro-batch times the ranks, {each}"
            )
        self._config.accumulation_steps = int(train_batch_size // each)
        self._batch_start = self.micro_steps

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Keeps the accumulation steps."""
        if micro_batch_size < 1:
            raise InputError(f"the micro-batch must be at least 1, not {micro_batch_size}")
        self._config.micro_batch_size = micro_batch_size

    def deepspeed_io(
        self,
        dataset: Dataset[Any],
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Sampler[Any] | None = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> Loader:
        """A loader like that of `training_data`. Only the route "train" is shuffled."""
        collate, workers = collate_fn or self.collate_fn, num_local_io_workers or 0
        return make_loader(
            dataset, self._config, collate, batch_size, data_sampler, route == "train", workers
        )

    def compile(
        self, backend: Any = "inductor", compile_kwargs: Any = None, **options: Any
    ) -> None:
        """Compiles the model in place. `options` go to torch.compile too."""
        self.module.compile(backend=backend, **{**(compile_kwargs or {}), **options})

    def empty_partition_cache(self) -> None:
        """Needless: the engine holds what was planned at start-up, and no more."""

    def offload_states(self, *args: object, **kwargs: object) -> None:
        """Moves nothing, since the config has placed the state for good."""
        warnings.warn(
            "offload_states frees nothing: set offload_optimizer, offload_param or "
            "overspill.device_memory in the config to leave more of the device free",
            stacklevel=2,
        )

    def reload_states(self, non_blocking: bool = False) -> None:
        """Needless: see `offload_states`."""

    def wait(self) -> None:
        """Finishes the background update. Needed only to time a step."""
        _core.wait(self._store.handle)
        self._store.calm = None

    def destroy(self) -> None:
        """Ends training. As in DeepSpeed the model keeps its weights, so memory and disk are
        freed when it is initialised again or dropped."""
        self._store.retired, self._store.calm = True, None

    def close(self) -> None:
        """Frees memory and disk now. The model's weights go with them."""
        self._store.close()

    # ---- Results ----

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        """The model's `state_dict` as ordinary tensors in host memory. Ties are kept."""
        return _export.copy_state(self.module, exclude_frozen_parameters, folder=None)

    save_checkpoint = _checkpoint.save_checkpoint
    load_checkpoint = _checkpoint.load_checkpoint
    save_16bit_model = save_fp16_model = _export.save_16bit_model
    _zero3_consolidated_16bit_state_dict = _export.consolidated_state_dict
    _consolidated_16bit_state_dict = _export.consolidated_state_dict

    # ---- Queries ----

    def stats(self) -> dict[str, Any]:
        """Where the bytes live, and how many have moved."""
        return _core.stats(self._store.handle)

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the latest step, before clipping."""
        return self._trainer().gradient_norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._trainer().param_groups]

    def get_mom(self) -> list[tuple[float, float]]:
        return [group["betas"] for group in self._trainer().param_groups]

    def steps_per_print(self) -> int | None:
        return self._config.steps_per_print or None

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._config.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._config.accumulation_steps

    def train_batch_size(self) -> int:
        return self._config.micro_batch_size * self._config.accumulation_steps * self.world_size

    def gradient_clipping(self) -> float:
        return self._config.gradient_clipping

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def zero_optimization(self) -> bool:
        return self._config.stage > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self._config.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._config.stage == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._config.gather_16bit_weights

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16
