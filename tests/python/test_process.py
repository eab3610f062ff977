"""Signals, threads, forks, and what is left when a job ends."""

import contextlib
import gc
import os
import signal
import sys
import threading
from pathlib import Path

import overspill
import pytest
import torch
from support import (
    MIB,
    Twins,
    assert_same,
    batch_for,
    config_for,
    masters_of,
    mlp,
    process_figure,
    spawn,
    start,
    thread_count,
    train,
)


def open_files(folder, process="self"):
    targets = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return [target for target in targets if target.startswith(str(folder))]


def slow_engine(swap):
    """Small requests, two at a time, make each update long."""
    return start(mlp(1024, 8), config_for(swap, aio={"block_size": 4096, "queue_depth": 2}))


@contextlib.contextmanager
def on_gil_release(action):
    """Runs `action` on another thread, which gets its turn only if this one lets go of the GIL."""
    gate, interval = threading.Lock(), sys.getswitchinterval()
    gate.acquire()
    thread = threading.Thread(target=lambda: gate.acquire() and action())
    sys.setswitchinterval(1000)
    try:
        thread.start()
        gate.release()
        yield
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_a_wait_releases_the_gil(swap):
    engine, ran = slow_engine(swap), []
    train(engine)
    with on_gil_release(lambda: ran.append(True)):
        engine.wait()
        assert ran


def test_ctrl_c_ends_a_wait_and_loses_nothing(swap):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    engine, undisturbed = slow_engine(swap), slow_engine(swap)
    train(engine)
    with (
        pytest.raises(KeyboardInterrupt),
        on_gil_release(lambda: os.kill(os.getpid(), signal.SIGINT)),
    ):
        engine.wait()
    written = engine.stats()["disk_written_bytes"]
    engine.wait()
    assert engine.stats()["disk_written_bytes"] > written, "the wait ran to its end"
    train(engine)
    train(undisturbed, 2)
    assert_same(masters_of(engine), masters_of(undisturbed))


def test_ctrl_c_after_any_engine_call_leaves_no_lease(swap):
    twins = Twins(mlp(), config_for(swap))
    batch = batch_for(twins.model)

    def forward_interrupted_after(calls):
        def profile(frame, event, function):
            nonlocal calls
            if event == "c_return" and function.__module__ == "overspill._core":
                calls -= 1
                if calls == 0:
                    raise KeyboardInterrupt

        sys.setprofile(profile)
        try:
            twins.model(batch)
        finally:
            sys.setprofile(None)

    for calls in range(1, 4):
        with pytest.raises(KeyboardInterrupt):
            forward_interrupted_after(calls)
        twins.train(1)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loader_workers_do_not_disturb_training(swap):
    twins = Twins(mlp(), config_for(swap))
    loader = torch.utils.data.DataLoader(range(2), num_workers=2, multiprocessing_context="fork")
    for _ in range(3):
        # Each epoch forks while the last update is in flight.
        for _ in loader:
            twins.backward()
            twins.step()
    twins.check()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_cannot_use_the_model(swap):
    twins = Twins(mlp(), config_for(swap))
    loader = torch.utils.data.DataLoader(
        range(1),
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda _: twins.model[0].weight.sum().item(),
    )
    with pytest.raises(overspill.InputError, match="forked"):
        list(loader)
    twins.train()


def test_nothing_is_left_after_sigkill(swap):
    script = """
engine = start(mlp(), config_for(swap))
print(flush=True)
while True:
    train(engine)
"""
    with spawn(swap, script) as child:
        try:
            child.stdout.readline()
            assert open_files(swap, child.pid)
        finally:
            child.kill()
    assert not list(swap.iterdir())


def test_dropping_the_model_frees_everything(swap):
    def held():
        gc.collect()
        return process_figure("status", "VmRSS") * 1024, len(open_files(""))

    config = config_for(swap, overspill={"host_memory": "128MiB"})
    with overspill.zero.Init(config=config):
        model = mlp(512, 40)
    engine = start(model, config)
    train(engine)
    del engine
    assert open_files(swap), "the model alone keeps its weights"
    memory, descriptors = held()
    del model
    # At once: a cycle would hold the disk until the collector happened to run.
    assert not open_files(swap)
    assert held()[0] < memory - 100 * MIB
    assert held()[1] < descriptors


def test_close_frees_everything_at_once(swap):
    gc.collect()
    descriptors = open_files("")
    engine = start(mlp(), config_for(swap))
    train(engine)
    engine.close()
    assert open_files("") == descriptors
    with pytest.raises(RuntimeError, match="closed"):
        train(engine)


def test_destroy_keeps_the_weights_for_another_engine(swap):
    twins = Twins(mlp(), config_for(swap))
    twins.train()
    twins.engine.destroy()
    files = len(open_files(swap))
    second = start(twins.model, config_for(swap))
    twins.check()
    assert len(open_files(swap)) == files
    train(second)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_long_run_holds_no_more_than_a_short_one(swap):
    engine = start(mlp(), config_for(swap))
    rows = torch.utils.data.DataLoader(range(100), num_workers=2, multiprocessing_context="fork")
    held = []
    for _ in range(10):
        for row in rows:
            train(engine)
            if row % 20 == 0:
                engine.save_checkpoint(swap.parent / "checkpoints", "tag")
            if row == 90:
                gc.collect()
                threads = thread_count()
                held.append((process_figure("status", "RssAnon"), len(open_files("")), threads))
    assert engine.global_steps == 1000
    memory_kib, descriptors, threads = zip(*held[2:], strict=True)
    assert max(memory_kib) - memory_kib[0] < 1024
    assert max(descriptors[4:]) <= max(descriptors[:4])
    assert max(threads[4:]) <= max(threads[:4])


def test_an_idle_openmp_team_lasts_from_a_step_to_the_next_pass(swap):
    script = """
import contextlib, time
def await_threads(count):
    for _ in range(2000):
        with contextlib.suppress(OSError):
            if thread_count() == count:
                return print("seen")
        time.sleep(0.01)
torch.set_num_threads(2)
torch.ones(MIB).add_(1)
engine = start(mlp(), config_for(swap))
engine.backward(loss_of(engine))
before = thread_count()
passes = lambda: loss_of(engine), lambda: engine.backward(loss_of(engine.module))
for end in (*passes, engine.wait):
    engine.backward(loss_of(engine))
    engine.step()
    await_threads(before + 2)
    end()
    await_threads(before)
"""
    assert spawn(swap, script).communicate()[0].split() == ["seen"] * 6
