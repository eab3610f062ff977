"""What a run shows of itself."""

import json
import re

import overspill
import pytest
from support import config_for, mlp, start, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def traced(swap, path):
    config = config_for(swap)
    config["overspill"] |= {"trace_file": path, "host_memory": "4MiB"}
    return start(mlp(width=600, depth=4), config)


def test_the_trace_is_whole_after_each_step_and_shows_overlap(swap, tmp_path):
    path = tmp_path / 'a "trace".json'
    engine = traced(swap, path)
    for _ in range(3):
        train(engine)
        spans = [event for event in json.loads(path.read_text()) if event["ph"] == "X"]
    assert {"read", "update", "write", "compute"} <= {span["name"] for span in spans}
    ends = {}
    for span in sorted(spans, key=lambda span: span["ts"]):
        assert span["ts"] >= ends.get(span["tid"], 0)
        ends[span["tid"]] = span["ts"] + span["dur"]
    assert len(ends) > 2


def test_two_engines_do_not_share_a_trace(swap, tmp_path):
    engines = [traced(swap, tmp_path / "trace") for _ in range(2)]
    for engine in engines:
        train(engine)
    assert all(len(json.loads((tmp_path / name).read_text())) > 9 for name in ("trace", "trace.1"))


def test_a_trace_that_cannot_be_written_is_refused(swap, tmp_path):
    with pytest.raises(overspill.InputError, match=r"trace_file.*missing/trace: No such file"):
        traced(swap, tmp_path / "missing/trace")


def test_the_breakdown_adds_up(swap, caplog):
    engine = start(mlp(), config_for(swap, wall_clock_breakdown="True"))
    train(engine, 3)
    lines = [line for line in caplog.messages if " took " in line]
    assert len(lines) == 3
    total, *parts = map(float, re.findall(r"\d+\.\d+", lines[-1]))
    assert len(parts) == 5
    assert sum(parts) == pytest.approx(total, abs=0.003)
    waits = engine.stats()["waits"]
    assert waits["disk"] > 0 == waits["ranks"]
    assert sum(waits.values()) == pytest.approx(engine.stats()["wait_seconds"])


def test_the_profiler_counts_one_step(swap, tmp_path):
    section = {"enabled": True, "profile_step": 2, "output_file": tmp_path / "flops"}
    config = config_for(swap, flops_profiler=section, gradient_accumulation_steps=2)
    train(start(mlp(width=200, depth=3), config), 6)
    first, *modules = (tmp_path / "flops").read_text().splitlines()
    # Three products a layer, but the first layer's input needs no gradient.
    assert first.startswith(f"step 2: {2 * 8 * (2 * 4 * 200 * 200):.4g} FLOP")
    assert len(modules) >= 3


def test_tensorboard_gets_each_step(swap, tmp_path):
    section = {"enabled": True, "output_path": tmp_path, "job_name": "job"}
    engine = start(mlp(), config_for(swap, tensorboard=section, train_batch_size=4))
    train(engine, 2)
    events = EventAccumulator(str(tmp_path / "job")).Reload()
    assert [point.step for point in events.Scalars("Train/Samples/train_loss")] == [4, 8]
    norm = events.Scalars("Train/Samples/grad_norm")[-1].value
    assert norm == pytest.approx(engine.get_global_grad_norm())
