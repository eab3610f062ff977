"""Launches ranks_job.py, and checks its results against plain PyTorch on the joined batch."""

import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import ranks_job
import torch
from namespaces import run_together
from ranks_job import ADAM, CLIPPING, LOSS_SCALE, OVERFLOWING_STEP, STEPS, Case, Model
from support import assert_same, flat

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
LIMIT_S = 400


def launcher_command(launcher, ranks):
    if launcher == "mpirun":
        return [*MPIRUN, "-n", str(ranks), sys.executable]
    options = f"-m torch.distributed.run --standalone --nproc-per-node={ranks}"
    return [sys.executable, *options.split()]


def run_parity(commands_for, ranks, **variables):
    """`commands_for` puts launchers before a script. Results are by rank, and then by case."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder, "config.json").write_text('{"train_micro_batch_size_per_gpu": 2}')
        run_together(commands_for([ranks_job.__file__, "parity", folder]), LIMIT_S, **variables)
        assert not list(Path(folder).glob("swap/*"))
        return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(ranks)]


@functools.cache
def results_of(launcher, ranks):
    return run_parity(lambda job: [launcher_command(launcher, ranks) + job], ranks, **CPU_ONLY)


def run_as_srun_would(task, folder, **variables):
    """With no launcher to end the survivors. Returns each rank's exit status and output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": str(probe.getsockname()[1])}
    processes = [
        subprocess.Popen(
            [sys.executable, ranks_job.__file__, task, folder],
            env=os.environ | variables | place | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        # Less than the job's timeout_s.
        outputs = [process.communicate(timeout=LIMIT_S / 4)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


@functools.cache
def train_plain(ranks, dtype, accumulation, device, exact=False, clipping=CLIPPING, **adam):
    """Returns the masters. `exact` computes in float64 from the same start."""
    model = Model().to(device, DTYPES[dtype])
    master_dtype = torch.float64 if exact else torch.float32
    compute_dtype = torch.float64 if exact else DTYPES[dtype]
    masters = [p.detach().to(master_dtype, copy=True) for p in model.parameters()]
    optimizer = torch.optim.AdamW(masters, **ADAM | adam)
    scale = LOSS_SCALE if dtype == "fp16" else 1
    for step in range(STEPS):
        if dtype == "fp16" and step == OVERFLOWING_STEP:
            scale /= 2
            continue
        for parameter, master in zip(model.parameters(), masters, strict=True):
            parameter.data, master.grad = master.to(compute_dtype, copy=True), None
        for micro_batch in range(accumulation):
            joined = torch.cat([ranks_job.tokens_of(r, step, micro_batch) for r in range(ranks)])
            loss = model(joined.to(device)) * ranks_job.weight_of(step) / accumulation * scale
            gradients = torch.autograd.grad(loss, [*model.parameters()], allow_unused=True)
            for master, gradient in zip(masters, gradients, strict=True):
                if gradient is not None:
                    before = 0 if master.grad is None else master.grad
                    master.grad = before + gradient.to(master_dtype) / scale
        torch.nn.utils.clip_grad_norm_(masters, clipping)
        optimizer.step()
    return flat(masters).double()


def check_parity(results, device="cpu"):
    for case in ranks_job.cases_for(len(results)):
        for other in results[1:]:
            assert_same(other[case]["masters"], results[0][case]["masters"])
            assert other[case]["skipped"] == (case.dtype == "fp16"), case
        plain = functools.partial(train_plain, len(results), case.dtype, case.accumulation, device)
        ours, expected = results[0][case]["masters"].double(), plain()
        if case.variant == "quantized":
            moved = expected.dist(flat(Model().parameters()))
            assert moved / 1000 < ours.dist(expected) < moved / 2
            continue
        tolerance = (4 if case.dtype == "fp32" else 2) * expected.dist(plain(exact=True))
        assert ours.dist(expected) < tolerance, case
        assert ours.dist(plain(clipping=torch.inf)) > tolerance, case
        assert ours.dist(plain(weight_decay=0)) > tolerance, case


def check_same_bits(results, others):
    for case in ranks_job.cases_for(len(results)):
        assert torch.equal(results[0][case]["masters"], others[0][case]["masters"]), case


def check_placement_changes_nothing(results):
    expected = results[0][Case(0, "cpu")]["masters"]
    for case in ranks_job.cases_for(len(results)):
        # Pairs that share a secondary copy are summed first, as nodes are.
        if case.dtype == "fp32" and case.variant not in ("hpz", "quantized"):
            assert torch.equal(results[0][case]["masters"], expected), case
