"""Fine-tune GPT-2 with its weights, gradients and optimizer state on disk.

By default it learns the voice of Python's language reference, which comes with Python.
Under torchrun, mpirun or srun, each rank holds one shard and trains on rows of its own.
"""

import argparse
import contextlib
import io
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import overspill
import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from tqdm import tqdm

MODEL = "openai-community/gpt2"
PROMPTS = ["The class", "An exception is"]
BATCH_ROWS, ROW_TOKENS, HELD_OUT_ROWS = 4, 64, 16
MIB = 2**20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    swap = Path(__file__).resolve().parents[1] / "build" / "swap"
    parser.add_argument("--nvme-path", default=swap, help="a folder on a fast disk (%(default)s)")
    parser.add_argument("--host-memory", default="256MiB", help="RAM for a rank (%(default)s)")
    parser.add_argument("--text", type=Path, help="a text file to learn from instead")
    parser.add_argument("--prompt", action="append", help="text to continue; may be repeated")
    parser.add_argument("--steps", type=int, default=40, help="training steps (%(default)s)")
    parser.add_argument("--bf16", action="store_true", help="faster if the CPU has bf16 units")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def make_config(arguments: argparse.Namespace) -> dict[str, Any]:
    """A DeepSpeed ZeRO-Infinity config. Only the last section, which is optional, is ours."""
    on_disk = {"device": "nvme", "nvme_path": arguments.nvme_path}
    budgets = {"host_memory": arguments.host_memory}
    # Many ranks need room to gather and to sum whole units, which the engine works out.
    if dist.get_world_size() == 1:
        budgets["device_memory"] = "256MiB"
    return {
        "train_micro_batch_size_per_gpu": BATCH_ROWS,
        "bf16": {"enabled": arguments.bf16},
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-4, "weight_decay": 0.01}},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 3, "offload_param": on_disk, "offload_optimizer": on_disk},
        "overspill": budgets,
    }


def load_rows(path: Path | None, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """Cuts the text into rows of tokens, and returns those to train on and those held out."""
    if path:
        text = path.read_text(encoding="utf-8", errors="replace")
    else:
        # Topics overlap, and a repeated paragraph would leak into the held-out rows.
        paragraphs = (" ".join(p.split()) for t in topics.values() for p in t.split("\n\n"))
        text = "\n".join(dict.fromkeys(p for p in paragraphs if p.endswith(".")))
    tokens = torch.tensor(tokenizer(text).input_ids)
    least = (HELD_OUT_ROWS + BATCH_ROWS) * ROW_TOKENS
    if len(tokens) < least:
        raise ValueError(f"the text has {len(tokens)} tokens; it needs at least {least}")
    rows = tokens.unfold(0, ROW_TOKENS, ROW_TOKENS)
    rows = rows[torch.randperm(len(rows))]
    return rows[HELD_OUT_ROWS:], rows[:HELD_OUT_ROWS]


@torch.no_grad()
def show_model(
    title: str, engine: overspill.Engine, tokenizer: Any, held_out: Tensor, prompts: list[str]
) -> None:
    engine.eval()
    batches = held_out.to(engine.device).split(BATCH_ROWS)
    loss = torch.stack([engine(batch, labels=batch).loss for batch in batches]).mean()
    print(f"\n{title}: held-out loss {loss:.3f}")
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(engine.device)
    outputs = engine.generate(**inputs, max_new_tokens=32, no_repeat_ngram_size=3)
    for text in tokenizer.batch_decode(outputs, skip_special_tokens=True):
        print("  >", " ".join(text.split()))
    print(flush=True)


def train(engine: overspill.Engine, rows: Tensor, steps: int) -> None:
    engine.train()
    progress = tqdm(range(steps), desc="Training", unit="step", disable=engine.global_rank > 0)
    for _ in progress:
        chosen = torch.randint(len(rows), (engine.world_size, BATCH_ROWS))
        batch = rows[chosen[engine.global_rank]].to(engine.device)
        loss = engine(batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def show_bytes(stats: dict[str, Any]) -> None:
    columns = {"weights": "weight", "gradients": "gradient", "optimizer": "state", "peak": "peak"}
    print("Where the bytes lived, in MiB (the peak includes buffers):")
    print(" " * 8 + "".join(f"{title:>11}" for title in columns))
    for tier in ("device", "host", "disk"):
        sizes = (stats[tier][f"{kind}_bytes"] / MIB for kind in columns.values())
        print(f"  {tier:6}" + "".join(f"{size:11,.0f}" for size in sizes))
    read, written = stats["disk_read_bytes"] / 1e9, stats["disk_written_bytes"] / 1e9
    print(f"The disk read {read:.1f} GB and wrote {written:.1f} GB (I/O: {stats['io']}).")
    print(f"PyTorch waited {stats['wait_seconds']:.1f} s in all for transfers and updates.")


def fine_tune(arguments: argparse.Namespace) -> None:
    config, prompts = make_config(arguments), arguments.prompt or PROMPTS
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    rows, held_out = load_rows(arguments.text, tokenizer)

    # Each parameter goes to disk as it is loaded, so the model is never whole in memory.
    with overspill.zero.Init(config_dict_or_path=config):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    engine, _, _, _ = overspill.initialize(
        model=model,
        config=config,
        lr_scheduler=lambda adam: torch.optim.lr_scheduler.LinearLR(adam, 1, 0, arguments.steps),
    )

    show_model("Before", engine, tokenizer, held_out, prompts)
    train(engine, rows, arguments.steps)
    show_model("After", engine, tokenizer, held_out, prompts)
    show_bytes(engine.stats())


def main() -> None:
    arguments = parse_arguments()
    overspill.init_distributed()
    # Every rank does the same, so one speaks for all.
    with contextlib.redirect_stdout(sys.stdout if dist.get_rank() == 0 else io.StringIO()):
        fine_tune(arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except (overspill.OverspillError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
