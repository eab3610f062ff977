"""Fine-tune GPT-2 with exact and with compact state, and compare the held-out losses.

Both runs see the same batches of Python's language reference, and the same dropout. The status is
1 if the losses differ by more than 0.5%.
"""

import argparse
import sys
from pydoc_data.topics import topics
from typing import Any

import overspill
import torch
import transformers
from compare import wide_products
from torch import Tensor

MODEL = "openai-community/gpt2"
BATCH_ROWS, ROW_TOKENS, HELD_OUT_ROWS = 4, 32, 128
TOLERANCE = 0.005


def load_rows() -> Tensor:
    # Topics overlap, and a repeated paragraph would leak into the held-out rows.
    paragraphs = {" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n")}
    text = "\n".join(sorted(p for p in paragraphs if p.endswith(".")))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    rows = tokens.unfold(0, ROW_TOKENS, ROW_TOKENS)
    return rows[torch.randperm(len(rows))]


@torch.no_grad()
def loss_on(engine: overspill.Engine, rows: Tensor) -> float:
    engine.eval()
    batches = rows.to(engine.device).split(16)
    return float(torch.stack([engine(batch, labels=batch).loss for batch in batches]).mean())


def fine_tune(state: str, rows: Tensor, arguments: argparse.Namespace) -> float:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": BATCH_ROWS,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": arguments.lr, "weight_decay": 0.01}},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
        "overspill": {"state": state},
    }
    engine, *_ = overspill.initialize(
        model=transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        config=config,
        lr_scheduler=lambda adam: torch.optim.lr_scheduler.LinearLR(adam, 1, 0, arguments.steps),
    )
    held_out, training = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]
    before = loss_on(engine, held_out)
    engine.train()
    torch.manual_seed(arguments.seed)
    for _ in range(arguments.steps):
        batch = training[torch.randint(len(training), (BATCH_ROWS,))].to(engine.device)
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()
    after, state_mib = loss_on(engine, held_out), engine.stats()["host"]["state_bytes"] / 2**20
    print(f"{state}: held-out loss {before:.4f} -> {after:.4f}, state {state_mib:.0f} MiB")
    engine.close()
    return after


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=1e-4, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    transformers.logging.set_verbosity_error()
    wide_products.use_where_needed()
    torch.manual_seed(arguments.seed)
    rows = load_rows()
    exact, compact = (fine_tune(state, rows, arguments) for state in ("exact", "int8"))
    print(f"int8 against exact: {compact / exact - 1:+.3%}")
    return 0 if abs(compact / exact - 1) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
