"""Makes Overspill answer wherever this process asks for DeepSpeed."""

import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from .._errors import InputError
from . import hugging_face, modules


def _lacking(name: str) -> str:
    return f"{name} is a part of DeepSpeed that Overspill, which stands in for it here, lacks"


class _Distribution(importlib.metadata.Distribution):
    """Trainers count DeepSpeed as present only if it has package metadata."""

    def read_text(self, filename: str) -> str | None:
        text = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {modules.VERSION}\n"
        return text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> NoReturn:
        raise FileNotFoundError(_lacking(f"the file {path}"))


class _StandIn(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name.partition(".")[0] != "deepspeed":
            return None
        if name in modules.CONTENTS:
            return ModuleSpec(name, self, origin="overspill", is_package=True)
        # A check for an optional part wants an answer, and an import wants the reason.
        if sys._getframe(2).f_code is importlib.util.find_spec.__code__:
            return None
        raise ModuleNotFoundError(_lacking(name))

    def exec_module(self, module: ModuleType) -> None:
        def find_member(member: str) -> ModuleType:
            name = f"{module.__name__}.{member}"
            if name not in modules.CONTENTS:
                raise AttributeError(_lacking(name))
            return importlib.import_module(name)

        vars(module).update(modules.CONTENTS[module.__name__], __getattr__=find_member)

    def find_distributions(self, context: Any = None) -> Iterable[_Distribution]:
        asked = getattr(context, "name", None) or "deepspeed"
        return [_Distribution()] if asked.lower() == "deepspeed" else []


class _Adapter(importlib.abc.MetaPathFinder):
    """Adapts a module once it is imported, so that none has to be imported early."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        adapt = hugging_face.ADAPTERS.get(name)
        spec = importlib.machinery.PathFinder.find_spec(name, path) if adapt else None
        if adapt and spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                adapt(module)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def enable() -> None:
    """From now on `import deepspeed` gives Overspill, whether or not DeepSpeed is installed."""
    if any(isinstance(finder, _StandIn) for finder in sys.meta_path):
        return
    if "deepspeed" in sys.modules:
        raise InputError(
            "DeepSpeed itself has been imported already: call overspill.enable() before the "
            "script's other imports, or run the script with `python -m overspill`"
        )
    sys.meta_path[:0] = _StandIn(), _Adapter()
    modules.add_attributes()
    hugging_face.catch_up()
