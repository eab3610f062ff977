"""The model wrapper that `initialize` returns, with DeepSpeed's loop methods."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from . import _core
from ._activations import paging_checkpoints
from ._config import Config
from ._distributed import local_rank, rank
from ._errors import InputError, UnsupportedError
from ._optimizer import PagedAdam
from ._paged import PagedTensor, plain
from ._store import Store


class Engine(nn.Module):
    """Call it as the model, then `backward(loss)` and `step()` once for each micro-batch."""

    def __init__(
        self,
        module: nn.Module,
        store: Store,
        config: Config,
        optimizer: PagedAdam | None,
        lr_scheduler: Any,
    ) -> None:
        super().__init__()
        self.module = module
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.device = store.device
        self.global_rank, self.local_rank, self.world_size = rank(), local_rank(), config.ranks
        self.micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self._store, self._config = store, config
        self._forced_boundary: bool | None = None
        self._step_applied = False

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
        with self._explaining_memory(), paging_checkpoints(self._store):
            return self.module(*args, **kwargs)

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
        optimizer = self._trainer()
        optimizer.loss_was_scaled = True
        if scale_wrt_gas:
            loss = loss / self._config.accumulation_steps
        return loss.float() * optimizer.loss_scale

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Returns the loss divided by the accumulation steps, unless `scale_wrt_gas` is false."""
        self._store.backward_is_ours = True
        try:
            with self._explaining_memory():
                self.scale(loss, scale_wrt_gas).backward(retain_graph=retain_graph)
        finally:
            self._store.backward_is_ours = False
        self._store.sync()
        return loss / self._config.accumulation_steps if scale_wrt_gas else loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch, and updates the weights if it was the last of its batch."""
        optimizer = self._trainer()
        averaged = self._config.accumulation_steps == 1 or optimizer.loss_was_scaled
        if not averaged and any(p.grad is not None for p in optimizer.group_numbers()):
            raise InputError(
                "with gradient_accumulation_steps, engine.step() needs engine.backward(loss) or "
                "engine.scale(loss).backward(), which average over the micro-batches"
            )
        self._step_applied = False
        if self.is_gradient_accumulation_boundary():
            optimizer.step()
            self._step_applied = not optimizer.overflow
            self.global_steps += 1
            self.global_samples += self.train_batch_size()
            self.skipped_steps += optimizer.overflow
            if self._step_applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(**(lr_kwargs or {}))
        self.micro_steps += 1

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._forced_boundary is not None:
            return self._forced_boundary
        return (self.micro_steps + 1) % self._config.accumulation_steps == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Overrides the count of micro-batches, until it is called again."""
        self._forced_boundary = is_boundary

    def wait(self) -> None:
        """Finishes the background update. Needed only to time a step."""
        _core.wait(self._store.handle)

    def destroy(self) -> None:
        """Frees memory and disk now. The model's weights go with them."""
        _core.close(self._store.handle)

    # ---- Results ----

    def module_state_dict(self) -> dict[str, Any]:
        """The model's `state_dict` as ordinary tensors in host memory. Ties are kept."""
        copies: dict[int, Tensor] = {}
        state = self.module.state_dict(keep_vars=True)
        originals = list(state.items())
        for name, value in originals:
            if isinstance(value, Tensor):
                if id(value) not in copies:
                    is_copy = isinstance(value, PagedTensor)
                    copies[id(value)] = plain(value).detach().to("cpu", copy=not is_copy)
                state[name] = copies[id(value)]
        return state

    def save_checkpoint(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(
            "checkpoints are not supported; engine.module_state_dict() gives the weights"
        )

    load_checkpoint = save_16bit_model = save_checkpoint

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

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16
