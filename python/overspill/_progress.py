"""A progress bar for long calls, shown on rank 0's terminal."""

from contextlib import AbstractContextManager
from typing import Any

from tqdm import tqdm

from ._distributed import rank


def late_bar(stage: str, **options: Any) -> Any:
    return tqdm(desc=stage, delay=1, leave=False, disable=None if rank() == 0 else True, **options)


class Progress(AbstractContextManager["Progress"]):
    _bar: Any = None
    _stage = ""

    def show(self, stage: str, fraction: float) -> None:
        if stage != self._stage:
            self.__exit__()
            self._stage = stage
            self._bar = late_bar(stage, total=1.0, bar_format="{l_bar}{bar}| {elapsed}<{remaining}")
        self._bar.update(fraction - self._bar.n)

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
