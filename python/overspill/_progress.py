"""A progress bar for long calls, shown on rank 0's terminal."""

from contextlib import AbstractContextManager
from typing import Any

from tqdm import tqdm

from ._distributed import rank


class Progress(AbstractContextManager["Progress"]):
    _bar: Any = None
    _stage = ""

    def show(self, stage: str, fraction: float) -> None:
        if stage != self._stage:
            self.__exit__()
            self._stage = stage
            self._bar = tqdm(
                desc=stage,
                total=1.0,
                bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
                delay=1,
                leave=False,
                disable=None if rank() == 0 else True,
            )
        self._bar.update(fraction - self._bar.n)

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
