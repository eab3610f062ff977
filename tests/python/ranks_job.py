"""What each rank runs in test_ranks.py: ranks_job.py TASK FOLDER [BACKEND].

Starting PyTorch is slow, so one launch runs many cases, and saves what came of each.
"""

import argparse
import gc
import os
import resource
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import overspill
import torch
import torch.distributed as dist
from overspill.utils import safe_get_full_fp32_param
from torch import nn

torch.set_num_threads(1)

ADAM = {"lr": 2e-3, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.5}
STEPS, CLIPPING, LOSS_SCALE, OVERFLOWING_STEP = 4, 1.0, 64, 1
EXPERTS, WIDTH, VOCABULARY = 5, 96, 1000


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({str(i): nn.Linear(WIDTH, WIDTH) for i in range(EXPERTS)})
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, choices):
        y = torch.zeros_like(x)
        for choice in choices.unique().tolist():
            y[choices == choice] = self.experts[str(choice)](x[choices == choice]).tanh()
        return x + self.gain * y


class Model(nn.Module):
    """Tied weights, a buffer, scalars, and experts: within a unit, and as units of their own."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList([Experts(), Experts()])
        self.last = Experts()
        self.register_buffer("shift", torch.randint(-8, 8, (WIDTH,)))

    def forward(self, tokens):
        x = (self.embedding(tokens) + self.shift / 8).to(self.embedding.weight.dtype)
        for layer in (*self.layers, self.last):
            x = layer(x, tokens % EXPERTS)
        logits = nn.functional.linear(x / 16, self.embedding.weight)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return nn.functional.cross_entropy(wide, (tokens * 7 + 1) % VOCABULARY)


def tokens_of(rank, step, micro_batch):
    """A rank uses one expert in a step, and no rank ever uses the last."""
    generator = torch.Generator().manual_seed(rank * 100 + step * 10 + micro_batch)
    rows = torch.randint(VOCABULARY // EXPERTS, (16,), generator=generator)
    return rows * EXPERTS + (rank + step) % (EXPERTS - 1)


def weight_of(step):
    """Adam ignores a constant factor, so clipping shows only if the norm varies."""
    return (0.125, 1, 8)[step % 3]


class Case(NamedTuple):
    stage: int
    offload: str
    dtype: str = "fp32"
    accumulation: int = 1
    # How the loop is written, or what else is switched on.
    variant: str = ""


def cases_for(ranks):
    """Every stage and tier at every size. The precisions take turns, to keep the tests short."""
    for stage in range(4):
        yield Case(stage, "cpu")
        yield Case(stage, "nvme")
        if stage % 3 == ranks % 3:
            yield Case(stage, "nvme", "bf16", 2)
            yield Case(stage, "cpu", "fp16")
    if ranks == 2:
        yield Case(2, "nvme", variant="torch loop")
        yield Case(3, "nvme", variant="torch loop")
        yield Case(3, "nvme", variant="zero.Init")
    if ranks == 4:
        yield Case(3, "nvme", variant="hpz")
        yield Case(3, "nvme", variant="quantized")


def config_of(case, swap):
    offload = {"device": case.offload, "nvme_path": swap}
    zero = {"stage": case.stage, "offload_param": offload, "offload_optimizer": offload}
    if case.variant in ("hpz", "quantized"):
        zero["zero_hpz_partition_size"] = 2
    if case.variant == "quantized":
        zero |= {"zero_quantized_weights": True, "zero_quantized_gradients": True}
    scaling = {"initial_scale_power": LOSS_SCALE.bit_length() - 1, "hysteresis": 1}
    # A GPU's spare memory would cache everything, and its transfers need more host memory.
    tight = {"host_memory": "640KiB"}
    if torch.cuda.is_available():
        tight = {"host_memory": "2MiB", "device_memory": "16MiB"}
    return {
        "train_batch_size": 16 * case.accumulation * dist.get_world_size(),
        "train_micro_batch_size_per_gpu": 16,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "gradient_clipping": CLIPPING,
        "bf16": {"enabled": case.dtype == "bf16"},
        "fp16": {"enabled": case.dtype == "fp16", **scaling},
        "zero_optimization": zero,
        "overspill": {"timeout_s": 200, **(tight if case.offload == "nvme" else {})},
    }


def start(case, swap):
    """Each rank builds other weights, and rank 0's must win."""
    config = config_of(case, swap)
    with overspill.zero.Init(config_dict_or_path=config, enabled=case.variant == "zero.Init"):
        model = Model(seed=dist.get_rank())
    return overspill.initialize(model=model, config=config)[0]


def train_step(engine, case, step):
    for micro_batch in range(case.accumulation):
        loss = engine(tokens_of(engine.global_rank, step, micro_batch).to(engine.device))
        # The script's own collectives must not deadlock with ranks that still need a unit.
        dist.all_reduce(loss.detach().cpu().clone())
        last = engine.global_rank == engine.world_size - 1
        overflows = case.dtype == "fp16" and step == OVERFLOWING_STEP and last
        loss = loss * (1e9 if overflows else weight_of(step))
        if case.variant == "torch loop":
            loss.backward()
            dist.all_reduce(torch.zeros(1))
            engine.optimizer.step()
            engine.optimizer.zero_grad()
        else:
            engine.backward(loss)
            engine.step()


def train(case, swap):
    engine = start(case, swap)
    for step in range(STEPS):
        train_step(engine, case, step)
    engine.wait()
    result = {"stats": engine.stats(), "skipped": engine.skipped_steps}
    masters = [safe_get_full_fp32_param(p).cpu().flatten() for p in engine.parameters()]
    engine.close()
    return result | {"masters": torch.cat(masters)}


def round_trip_of_large_tensor():
    """Each shard takes several pieces, and far more than a socket holds."""
    values = torch.arange(5e6 + 3).view(1, -1)
    model = nn.Linear(values.numel(), 1, bias=False)
    model.weight.data = values.clone()
    engine = overspill.initialize(model=model, config=config_of(Case(3, "cpu"), ""))[0]
    read = overspill.utils.safe_get_full_fp32_param(model.weight)
    same = torch.equal(read.cpu(), values) and torch.equal((model.weight + 0).cpu(), values)
    engine.close()
    return same


def parity(folder):
    ranks = dist.get_world_size()
    results = {tuple(case): train(case, folder / "swap") for case in cases_for(ranks)}

    parser = overspill.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int, default=-1)
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(folder / "config.json")])
    loader = overspill.initialize(args, nn.Linear(1, 1), training_data=range(24))[2]
    results["launch"] = {
        "local_rank": args.local_rank,
        "samples": torch.cat([*loader]).tolist(),
        "uses_mpi": "liboverspill_mpi" in Path("/proc/self/maps").read_text(),
    }
    results["large tensor"] = round_trip_of_large_tensor()
    torch.save(results, folder / f"{dist.get_rank()}.pt")


def report(name, action):
    try:
        action()
    except overspill.OverspillError as error:
        print(f"{name}: {type(error).__name__}: {error}", flush=True)


def faults(folder):
    odd, swap, case = dist.get_rank() == 1, folder / "swap", Case(3, "nvme")
    config = config_of(case, swap)
    report("config", lambda: start(Case(2 if odd else 3, "nvme"), swap))
    report("model", lambda: overspill.initialize(model=nn.Linear(3, 4 + odd), config=config))
    report("path", lambda: start(case, Path(__file__, "swap") if odd else swap))
    buffered = nn.Linear(3, 3)
    buffered.register_buffer("seen", torch.zeros(8 - 4 * odd))
    report("buffers", lambda: overspill.initialize(model=buffered, config=config))
    tiny = config_of(Case(3, "cpu"), "") | {"overspill": {"host_memory": "64KiB"}}
    report("budget", lambda: overspill.initialize(model=nn.Linear(255, 1), config=tiny))
    hasty = config | {"overspill": {"timeout_s": 2}}
    stalled = overspill.initialize(model=nn.Linear(3, 3), config=hasty)[0]
    if not odd:
        report("stall", stalled.step)
    dist.barrier()
    if odd:
        report("stall", stalled.step)
    engine = start(case, swap)
    report("state", lambda: engine.save_checkpoint(folder / "x", client_state={"f": odd or print}))
    train_step(engine, case, 0)
    if odd:
        os.kill(os.getpid(), signal.SIGKILL)
    report("death", lambda: train_step(engine, case, 1))


def death_in_transfer(folder):
    """One rank dies with exchanges under way, which only timeout_s may end."""
    case = Case(3, "cpu")
    config = config_of(case, "") | {"overspill": {"timeout_s": 15}}
    engine = overspill.initialize(model=Model(), config=config)[0]
    if dist.get_rank() == 1:
        engine.module.layers[0].gain.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    report("death", lambda: train_step(engine, case, 0))
    os._exit(0)  # PyTorch's own NCCL group would wait for the dead rank


def late_failure(folder):
    """The update fails on one rank after `step`, when the other has gone on to a barrier."""
    case = Case(3, "nvme")
    engine = start(case, folder / "swap")
    engine.backward(engine(tokens_of(0, 0, 0)))
    engine.wait()
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    engine.step()
    engine.wait()
    dist.barrier()


if __name__ == "__main__":
    overspill.init_distributed(*sys.argv[3:])
    gc.freeze()  # each of the many engines starts with a collection
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.destroy_process_group()
