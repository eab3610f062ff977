"""Ordinary Hugging Face scripts, which know nothing of Overspill.

    hugging_face_job.py INPUTS OUTPUTS [--deepspeed] SCENARIO...

Each scenario's results go to OUTPUTS/SCENARIO.pt.
"""

import argparse
import copy
import math
import os
from pathlib import Path

import accelerate
import datasets
import peft
import torch
import transformers
import trl

WORDS, WARMUP_STEPS, LR, DECAY, EPS = 300, 3, 3e-3, 0.1, 1e-6
CHECKPOINTING = {"gradient_checkpointing": True}
ON_GPU = torch.cuda.is_available()
# By default a GPU would cache all of these models.
GPU_BUDGETS = {"llama": "640KiB", "mixtral": "2304KiB"}


def make_inputs(folder):
    import tokenizers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2"
    )
    shape = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": WORDS}
    for name, config in {
        "llama": transformers.LlamaConfig(**shape, tie_word_embeddings=True),
        "mixtral": transformers.MixtralConfig(**shape, num_local_experts=4),
    }.items():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def token_rows(count, seed):
    rows = torch.randint(3, 40, (count, 12), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in rows]


def texts(count, seed):
    return ["".join(f" w{n}" for n in row["labels"][:6]) for row in token_rows(count, seed)]


def stock_config(model="llama", stage=3, names_optimizer=False):
    """All "auto", as Hugging Face's manual has it."""
    if not arguments.deepspeed:
        return None
    on_disk = {"device": "nvme", "nvme_path": str(arguments.outputs / "swap"), "pin_memory": True}
    automatic = ["reduce_bucket_size", "stage3_prefetch_bucket_size"]
    batch = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    config = dict.fromkeys([*batch, "gradient_clipping"], "auto") | {
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "bf16": {"enabled": "auto"},
        "zero_optimization": {
            "stage": stage,
            "offload_optimizer": on_disk,
            **({"offload_param": on_disk} if stage == 3 else {}),
            **dict.fromkeys(automatic, "auto"),
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "overspill": {"host_memory": "640KiB"},
    }
    if ON_GPU and stage == 3:
        config["overspill"]["device_memory"] = GPU_BUDGETS[model]
    elif ON_GPU:
        config["overspill"]["device_memory"] = "1280KiB"
    if names_optimizer:
        adam = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
        warmup = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
        config["optimizer"] = {"type": "AdamW", "params": adam}
        config["scheduler"] = {"type": "WarmupLR", "params": warmup}
    return config


def settings(folder, config, kind=transformers.TrainingArguments, **changes):
    common = {
        "output_dir": str(folder),
        "deepspeed": config,
        "use_cpu": not (config or ON_GPU),  # without it, Accelerate finds no ranks on a CPU
        "bf16": False,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": LR,
        "weight_decay": DECAY,
        "adam_epsilon": EPS,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(**common | changes)


def load(name="llama"):
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.inputs / name)
    torch.manual_seed(0)
    return model


def written_bytes(engine):
    return engine.stats()["disk_written_bytes"] if arguments.deepspeed else None


def results_of(trainer, folder):
    trainer.save_model(folder / "final")
    history = trainer.state.log_history
    names = "loss", "grad_norm", "eval_loss"
    curves = {name: [line[name] for line in history if name in line] for name in names}
    return curves | {"written": written_bytes(trainer.model_wrapped)}


def same_optimizer(model):
    """What the config's sections mean. DeepSpeed's warm-up lags by a step."""
    adam = torch.optim.AdamW(model.parameters(), LR, eps=EPS, weight_decay=DECAY)
    share = lambda step: min(1, math.log(max(step, 1), WARMUP_STEPS))  # noqa: E731
    return adam, torch.optim.lr_scheduler.LambdaLR(adam, share)


def full(folder):
    def make(folder):
        every = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2}
        best = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 3}
        config = stock_config(names_optimizer=True)
        chosen = settings(
            folder, config, max_steps=8, warmup_steps=WARMUP_STEPS, save_steps=2, **every, **best
        )
        model = load()
        return transformers.Trainer(
            model,
            chosen,
            train_dataset=token_rows(40, 0),
            eval_dataset=token_rows(8, 1),
            optimizers=(None, None) if config else same_optimizer(model),
        )

    first = make(folder)
    first.train()
    results = results_of(first, folder)
    results["kept"] = sorted(path.name for path in folder.glob("checkpoint-*"))
    resumed = make(folder / "resumed")
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-6"))
    return results | {"resumed": results_of(resumed, folder / "resumed")["loss"]}


class Generating(transformers.TrainerCallback):
    def __init__(self):
        self.tokens = []

    def on_step_end(self, args, state, control, model, **kwargs):
        prompt = torch.tensor([[5, 6, 7]], device=model.device)
        made = model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0)
        self.tokens.append(made.tolist())


def experts(folder):
    """Another Trainer evaluates the model first, so that it moves to a second engine."""
    chosen, generating = settings(folder, stock_config("mixtral")), Generating()
    judge = transformers.Trainer(load("mixtral"), chosen, eval_dataset=token_rows(8, 1))
    before = judge.evaluate()["eval_loss"]
    judge.accelerator.free_memory()
    chosen = settings(folder, stock_config("mixtral"), **CHECKPOINTING)
    # Accelerate would not wrap a model that it has prepared already in DDP.
    model = judge.model if arguments.deepspeed else load("mixtral")
    trainer = transformers.Trainer(
        model, chosen, train_dataset=token_rows(32, 0), callbacks=[generating]
    )
    trainer.train()
    generating.on_step_end(None, None, None, trainer.model)
    trainer.model.save_pretrained(folder / "direct", is_main_process=trainer.args.should_save)
    return results_of(trainer, folder) | {"before": [before], "tokens": generating.tokens}


def stage2(folder):
    chosen = settings(folder, stock_config(stage=2))
    trainer = transformers.Trainer(load(), chosen, train_dataset=token_rows(32, 0))
    trainer.train()
    if trainer.args.should_save:
        trainer.model.save_pretrained(folder / "direct")
    trainer.accelerator.wait_for_everyone()
    return results_of(trainer, folder)


def adapted(folder, **options):
    def make(folder):
        saving = {"save_strategy": "steps", "save_steps": 2}
        chosen = settings(folder, stock_config("mixtral"), **saving, **CHECKPOINTING)
        model = load("mixtral")
        if "modules_to_save" in options:
            model.resize_token_embeddings(WORDS + 4, mean_resizing=False)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=32, task_type="CAUSAL_LM", **options))
        return transformers.Trainer(model, chosen, train_dataset=token_rows(32, 0))

    trainer = make(folder)
    trainer.train()
    results = results_of(trainer, folder)
    if arguments.deepspeed:
        stats = trainer.model_wrapped.stats()
        results["state"] = sum(stats[tier]["state_bytes"] for tier in ("device", "host", "disk"))
    main = {"is_main_process": trainer.args.should_save}
    trainer.model.save_pretrained(folder / "direct", **main)
    trainer.model.merge_and_unload().save_pretrained(folder / "merged", **main)
    resumed = make(folder / "resumed")
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    return results | {"resumed": results_of(resumed, folder / "resumed")["loss"]}


def lora(folder):
    return adapted(folder, target_modules=["q_proj", "v_proj"])


def dora(folder):
    saved = ["embed_tokens", "lm_head"]
    return adapted(folder, target_modules=["o_proj"], use_dora=True, modules_to_save=saved)


def sft(folder):
    chosen = settings(folder, stock_config(), trl.SFTConfig)
    rows = datasets.Dataset.from_dict({"text": texts(32, 0)})
    trainer = trl.SFTTrainer(str(arguments.inputs / "llama"), chosen, train_dataset=rows)
    trainer.train()
    return results_of(trainer, folder)


def dpo(folder):
    chosen = settings(folder, stock_config(), trl.DPOConfig)
    columns = {"prompt": texts(32, 0), "chosen": texts(32, 1), "rejected": texts(32, 2)}
    trainer = trl.DPOTrainer(
        load(), load(), chosen, train_dataset=datasets.Dataset.from_dict(columns)
    )
    trainer.train()
    results = results_of(trainer, folder)
    if arguments.deepspeed:
        results["reference_read"] = trainer.ref_model.stats()["disk_read_bytes"]
        with trl.models.unwrap_model_for_generation(
            trainer.model_wrapped, trainer.accelerator
        ) as m:
            m.generate(torch.tensor([[5, 6]], device=m.device), max_new_tokens=2, pad_token_id=0)
    return results


def loop(folder):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    config = copy.deepcopy(stock_config())
    plugin = config and accelerate.DeepSpeedPlugin(config, gradient_clipping=0.5)
    accelerator = accelerate.Accelerator(
        deepspeed_plugin=plugin, cpu=not (config or ON_GPU), gradient_accumulation_steps=2
    )
    model = load()
    adam = torch.optim.AdamW(model.parameters(), LR, eps=EPS, weight_decay=DECAY)
    schedule = transformers.get_linear_schedule_with_warmup(adam, 1, 20)
    rows = torch.utils.data.DataLoader(token_rows(24, 0), batch_size=2)
    model, adam, rows, schedule = accelerator.prepare(model, adam, rows, schedule)
    losses = []
    for batch in rows:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            adam.step()
            schedule.step()
            adam.zero_grad()
        losses.append(accelerator.gather(loss.detach()).mean().item())
    accelerator.save_state(folder / "state")
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "state")
    accelerator.unwrap_model(model).save_pretrained(
        folder / "final",
        is_main_process=accelerator.is_main_process,
        state_dict=accelerator.get_state_dict(model),
    )
    return {"loss": losses, "written": written_bytes(model)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("inputs", type=Path)
    parser.add_argument("outputs", type=Path)
    parser.add_argument("--deepspeed", action="store_true")
    parser.add_argument("scenarios", nargs="+")
    arguments = parser.parse_args()
    for scenario in arguments.scenarios:
        results = globals()[scenario](arguments.outputs / scenario)
        if os.environ.get("RANK", "0") == "0":
            torch.save(results, arguments.outputs / f"{scenario}.pt")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
