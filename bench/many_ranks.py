"""Measures what ranks save at stage 3, in bytes and in loss, on the CPUs of one machine.

shards   each rank's memory and disk traffic, for 1, 2 and 4 ranks
traffic  the bytes that leave each of four nodes of two ranks, with and without ZeRO++
loss     GPT-2's fine-tuning loss on two nodes of two ranks, with and without ZeRO++

The nodes are network namespaces, so the last two need root. Exits 1 if an aim is missed.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import overspill
import torch
import torch.distributed as dist
from compare import wide_products
from namespaces import Command, cluster_of, run_together
from torch import nn

MIB = 2**20
WIDTH, MEASURED_STEPS = 2048, 2
SHARDED_LAYERS, SENT_LAYERS = 32, 12
NODES, RANKS_PER_NODE = 4, 2
GPT2_STEPS, GPT2_ROWS = 20, 2
ZERO_PLUS_PLUS = {
    "zero_hpz_partition_size": RANKS_PER_NODE,
    "zero_quantized_weights": True,
    "zero_quantized_gradients": True,
}

Figures = dict[str, float]

# ---- On each rank ----


def config_with(offload: dict[str, Any], zero: dict[str, Any], **budgets: Any) -> dict[str, Any]:
    sections = {"offload_param": offload, "offload_optimizer": offload}
    return {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 3, **sections, **zero},
        "overspill": budgets,
    }


def kernel_figure(file: str, name: str, column: int = 0) -> int:
    line = re.findall(rf"^\s*{name}:(.*)", Path("/proc/self", file).read_text(), re.M)
    return int(line[0].split()[column]) if line else 0


def counters(engine: overspill.Engine) -> Figures:
    engine.wait()
    dist.barrier()
    figures = {
        "disk": kernel_figure("io", "read_bytes") + kernel_figure("io", "write_bytes"),
        "wire": kernel_figure("net/dev", "eth0", column=8),
        "sent": engine.stats()["sent_off_node_bytes"],
    }
    dist.barrier()
    return figures


def measure_steps(config: dict[str, Any], layers: int) -> Figures:
    """Bytes a step, once the order of units is known, and the memory that the engine took."""
    resident = kernel_figure("status", "RssAnon")
    with overspill.zero.Init(config_dict_or_path=config):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    engine = overspill.initialize(model=model, config=config)[0]

    def train(steps: int) -> Figures:
        for _ in range(steps):
            engine.backward(engine(torch.randn(2, WIDTH, dtype=torch.bfloat16)).square().mean())
            engine.step()
        return counters(engine)

    before, after = train(2), train(MEASURED_STEPS)
    figures = {name: (after[name] - before[name]) / MEASURED_STEPS for name in after}
    figures["resident"] = 1024 * (kernel_figure("status", "RssAnon") - resident)
    figures |= {tier: engine.stats()[tier]["peak_bytes"] for tier in ("host", "device")}
    engine.close()
    return figures


def shards_job(folder: Path) -> list[Figures]:
    on_disk = {"device": "nvme", "nvme_path": folder / "swap"}
    share = 64 * MIB // dist.get_world_size()
    configs = config_with({"device": "cpu"}, {}), config_with(on_disk, {}, host_memory=share)
    return [measure_steps(config, SHARDED_LAYERS) for config in configs]


def traffic_job(folder: Path) -> list[Figures]:
    configs = (config_with({"device": "cpu"}, zero) for zero in ({}, ZERO_PLUS_PLUS))
    return [measure_steps(config, SENT_LAYERS) for config in configs]


def fine_tune(zero: dict[str, Any]) -> Figures:
    import finetune_gpt2
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(finetune_gpt2.MODEL)
    rows, held_out = finetune_gpt2.load_rows(None, tokenizer)
    config = config_with({"device": "cpu"}, zero)
    with overspill.zero.Init(config_dict_or_path=config):
        model = transformers.AutoModelForCausalLM.from_pretrained(finetune_gpt2.MODEL)
    engine = overspill.initialize(model=model, config=config)[0]
    mine = slice(engine.global_rank, None, engine.world_size)

    @torch.no_grad()
    def held_out_loss() -> float:
        return float(engine.eval()(held_out[mine], labels=held_out[mine]).loss)

    figures = {"held out, before": held_out_loss(), "training": 0.0}
    torch.manual_seed(engine.global_rank)
    for batch in rows[mine].split(GPT2_ROWS)[:GPT2_STEPS]:
        figures["training"] += engine.backward(engine.train()(batch, labels=batch).loss).item()
        engine.step()
    figures["training"] /= GPT2_STEPS
    figures["held out, after"] = held_out_loss()
    engine.close()
    return figures


def loss_job(folder: Path) -> list[Figures]:
    return [fine_tune({}), fine_tune(ZERO_PLUS_PLUS)]


# ---- The launcher. Results are by rank, and then by run. ----


def collect(commands: Sequence[Command], folder: Path) -> list[list[Figures]]:
    examples = str(Path(__file__).resolve().parents[1] / "examples")
    run_together(commands, 3600, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1", PYTHONPATH=examples)
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def on_one_node(job: str, ranks: int) -> list[list[Figures]]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        launcher = f"-m torch.distributed.run --standalone --nproc-per-node={ranks}".split()
        command = [sys.executable, *launcher, __file__, job, "--as-rank", folder]
        return collect([command], Path(folder))


def on_nodes(job: str, nodes: int) -> list[list[Figures]]:
    with cluster_of(nodes) as cluster:
        commands = cluster.torchrun(RANKS_PER_NODE, [__file__, job, "--as-rank", cluster.folder])
        return collect(commands, cluster.folder)


def shards() -> bool:
    columns = [(0, "host"), (0, "device"), (0, "resident"), (1, "disk")]
    worst = {}
    for ranks in (1, 2, 4):
        results = on_one_node("shards", ranks)
        worst[ranks] = {name: max(rank[run][name] for rank in results) for run, name in columns}
        cells = (
            f"{name} {size / MIB:6.0f} MiB"
            + (f" ({size * ranks / worst[1][name]:.3f} / N)" if worst[1][name] else "")
            for name, size in worst[ranks].items()
        )
        print(f"N = {ranks}:", ", ".join(cells), flush=True)
    return all(
        worst[n][name] * n <= 1.1 * worst[1][name] for n in worst for name in ("host", "disk")
    )


def traffic() -> bool:
    results, model_bytes = on_nodes("traffic", NODES), 2 * SENT_LAYERS * (WIDTH + 1) * WIDTH
    for run, title in enumerate(("plain", "ZeRO++")):
        sent = sum(rank[run]["sent"] for rank in results) / NODES / model_bytes
        wire = max(rank[run]["wire"] for rank in results) / model_bytes
        # All but its own share of each transfer leaves a node.
        limit = wire * NODES / (NODES - 1)
        print(f"{title}: counted {sent:.3f}, on the wire {wire:.3f}, on many nodes {limit:.3f}")
    return limit <= 0.8


def loss() -> bool:
    import huggingface_hub

    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    huggingface_hub.snapshot_download("openai-community/gpt2", allow_patterns=files)
    results, changes = on_nodes("loss", 2), []
    for name in results[0][0]:
        plain, ours = (sum(rank[run][name] for rank in results) / len(results) for run in (0, 1))
        changes.append(ours / plain - 1)
        print(f"{name}: plain {plain:.4f}, ZeRO++ {ours:.4f} ({changes[-1]:+.2%})")
    return max(map(abs, changes)) <= 0.01


def main() -> int:
    measures = {
        "shards": (shards, shards_job),
        "traffic": (traffic, traffic_job),
        "loss": (loss, loss_job),
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    launch, job = measures[arguments.measure]
    if not arguments.as_rank:
        return 0 if launch() else 1
    overspill.init_distributed()
    wide_products.use_where_needed()
    figures = job(arguments.as_rank)
    (arguments.as_rank / f"{dist.get_rank()}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
