"""`save_checkpoint` and `load_checkpoint`: what the C engine does not know of goes as extras."""

from __future__ import annotations

import copy
import json
import os
from typing import TYPE_CHECKING, Any

import torch

from . import _core
from ._contents import Contents, Extras, as_tensor
from ._encoding import decode, encode
from ._errors import InputError, UnsupportedError, logger

if TYPE_CHECKING:
    from ._engine import Engine

_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_STATE = _core.EXTRA_PRIVATE, "state.json"


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _model_config(engine: Engine) -> Extras:
    """What from_pretrained needs beside an export. Its dtype is left to the exported weights."""
    config = getattr(engine.module, "config", None)
    if config is None or not hasattr(config, "to_json_string"):
        return {}
    members = json.loads(config.to_json_string())
    members.pop("dtype", None)
    return {(_core.EXTRA_FILE, "config.json"): as_tensor(json.dumps(members, indent=2).encode())}


def _group_members(engine: Engine) -> list[list[str]]:
    names = {parameter: name for name, parameter in engine.module.named_parameters()}
    groups = engine.optimizer.param_groups if engine.optimizer else []
    return [[names[p] for p in group["params"] if p in names] for group in groups]


def _extras_of(engine: Engine, contents: Contents, client_state: dict[str, Any]) -> Extras:
    optimizer, scheduler = engine.optimizer, engine.lr_scheduler
    text, tensors = encode(
        {
            "client_state": client_state,
            "counters": {name: getattr(engine, name) for name in _COUNTERS},
            "module": contents.values,
            "param_groups": [*map(_settings, optimizer.param_groups)] if optimizer else None,
            "group_members": _group_members(engine),
            "lr_scheduler": scheduler.state_dict() if hasattr(scheduler, "state_dict") else None,
            "lr_scheduler_type": type(scheduler).__name__,
        }
    )
    return {
        _STATE: as_tensor(text),
        **{(_core.EXTRA_PRIVATE, str(number)): tensor for number, tensor in enumerate(tensors)},
        **contents.buffer_extras(),
        **_model_config(engine),
    }


def save_checkpoint(
    engine: Engine,
    save_dir: str | os.PathLike[str],
    tag: object = None,
    client_state: dict[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Saves all that training needs to go on as `save_dir/tag`. Every rank must call it."""
    with engine._store.failing_together():
        contents = Contents(engine.module, engine._store)
        extras = _extras_of(engine, contents, client_state or {})
    contents.call(
        _core.save,
        save_dir,
        f"global_step{engine.global_steps}" if tag is None else tag,
        extras=extras,
        skip_frozen=exclude_frozen_parameters,
        keep_latest=not save_latest,
    )
    return True


def _read_state(extras: Extras) -> dict[str, Any]:
    """A checkpoint from a C program has none."""
    if _STATE not in extras:
        return {}
    count = sum(kind == _core.EXTRA_PRIVATE and name.isdecimal() for kind, name in extras)
    tensors = [extras[_core.EXTRA_PRIVATE, str(number)] for number in range(count)]
    return dict(decode(extras[_STATE].numpy().tobytes(), tensors))


def _check_buffers(contents: Contents, saved: dict[str, Any], strict: bool) -> None:
    own = contents.buffers | contents.values
    if strict and (different := sorted(own.keys() ^ saved.keys())):
        verb = "lacks" if different[0] in own else "has the unknown buffer"
        raise InputError(f"it is from another model: it {verb} {different[0]}")
    for name, buffer in contents.buffers.items():
        # A module takes its extra state in any shape.
        if name.endswith("_extra_state"):
            continue
        if name in saved and (shape := getattr(saved[name], "shape", ())) != buffer.shape:
            raise InputError(
                f"it is from another model: {name} is {[*shape]} there, and {[*buffer.shape]} here"
            )


def _check_groups(own: list[list[str]], state: dict[str, Any]) -> None:
    """Groups' settings, and a scheduler's rates, go back by position."""
    advice = "pass load_optimizer_states=False for its weights"
    if state.get("param_groups") and len(state["param_groups"]) != len(own):
        count = len(state["param_groups"])
        raise InputError(
            f"it has {count} parameter groups, and this optimizer {len(own)}; {advice}"
        )
    theirs = {name: i for i, names in enumerate(state.get("group_members", [])) for name in names}
    for number, names in enumerate(own):
        for name in names:
            if theirs.get(name, number) != number:
                raise InputError(
                    f"it has {name} in parameter group {theirs[name]}, and this optimizer in "
                    f"group {number}; make the groups as they were, or {advice}"
                )


def _check_scheduler(engine: Engine, state: dict[str, Any]) -> None:
    """Tries the state out, since only the scheduler knows what suits it."""
    scheduler, groups = engine.lr_scheduler, engine._trainer().param_groups
    advice = "pass load_lr_scheduler_states=False to keep this one's state"
    kinds = state.get("lr_scheduler_type"), type(scheduler).__name__
    if kinds[0] != kinds[1]:
        raise InputError(f"its scheduler is a {kinds[0]}, and this one a {kinds[1]}; {advice}")
    own, rates = copy.deepcopy(scheduler.state_dict()), [group["lr"] for group in groups]
    try:
        scheduler.load_state_dict(copy.deepcopy(state["lr_scheduler"]))
    except Exception as error:
        raise InputError(f"this scheduler cannot take its state ({error!r}); {advice}") from error
    finally:
        scheduler.load_state_dict(own)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


def load_checkpoint(
    engine: Engine,
    load_dir: str | os.PathLike[str],
    tag: object = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: object = None,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    """Returns the checkpoint's folder and its `client_state`, or Nones if `load_dir` has none yet.

    Every rank must call it. If it is refused, the engine is as it was.
    """
    if custom_load_fn is not None:
        raise UnsupportedError(
            "custom_load_fn is not supported: load with load_module_strict=False, then edit weights"
        )
    if tag is None and not _holds_checkpoint(os.path.expanduser(load_dir)):
        logger.warning("%s has no `latest` file, so nothing is loaded; or name a tag", load_dir)
        return None, None
    contents = Contents(engine.module, engine._store)
    optimizer = engine.optimizer if load_optimizer_states and not load_module_only else None
    scheduler = engine.lr_scheduler if load_lr_scheduler_states and not load_module_only else None
    state: dict[str, Any] = {}

    def accept(folder: str, extras: Extras) -> None:
        state.update(_read_state(extras), folder=folder)
        buffers = {name: t for (kind, name), t in extras.items() if kind == _core.EXTRA_BUFFER}
        state["module"] = state.get("module", {}) | buffers
        _check_buffers(contents, state["module"], load_module_strict)
        if optimizer:
            _check_groups(_group_members(engine), state)
        if scheduler and engine.optimizer and state.get("lr_scheduler"):
            _check_scheduler(engine, state)

    contents.call(
        _core.load,
        load_dir,
        tag,
        weights_only=optimizer is None,
        partial=not load_module_strict,
        accept=accept,
    )
    # So that autograd refuses a graph that saved the old weights, as it does without us.
    torch.autograd.graph.increment_version(list(engine.module.parameters()))
    torch.clear_autocast_cache()
    engine.module.load_state_dict(state["module"], strict=False)
    if optimizer:
        for group, settings in zip(
            optimizer.param_groups, state.get("param_groups") or [], strict=False
        ):
            group.update(settings)
    if not load_module_only:
        for name, count in state.get("counters", {}).items():
            setattr(engine, name, count)
    if scheduler and state.get("lr_scheduler"):
        scheduler.load_state_dict(state["lr_scheduler"])
    # The gradients of an unfinished batch are gone.
    engine._batch_start = engine.micro_steps
    return state["folder"], state.get("client_state", {})


def _holds_checkpoint(folder: str) -> bool:
    """A tag's own folder counts, as does an unreadable one: starting afresh would be wrong."""
    try:
        names = os.listdir(folder)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return any(name in ("latest", "manifest.json") or "_states.pt" in name for name in names)
