"""Unmodified Hugging Face libraries on Overspill, against the same scripts without a config."""

import subprocess
import sys
import tempfile
from pathlib import Path

import hugging_face_job
import pytest
import torch
import transformers
from namespaces import run_together
from ranks_support import CPU_ONLY, launcher_command
from safetensors.torch import load_file

SCENARIOS = ["full", "experts", "stage2", "lora", "dora", "sft", "dpo", "loop"]


@pytest.fixture(scope="module", params=[1, 2], ids=["1 rank", "2 ranks"])
def runs(request):
    """The folders of our run and of the plain one."""
    python = [sys.executable] if request.param == 1 else launcher_command("torchrun", request.param)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        inputs, ours, plain = (Path(name, part) for part in ("inputs", "ours", "plain"))
        hugging_face_job.make_inputs(inputs)
        job = [hugging_face_job.__file__, inputs]
        commands = [
            [*python, "-m", "overspill", *job, ours, "--deepspeed", *SCENARIOS],
            [*python, *job, plain, *SCENARIOS],
        ]
        one_gpu_or_none = CPU_ONLY if request.param > 1 else {"CUDA_VISIBLE_DEVICES": "0"}
        run_together(commands, 600, **one_gpu_or_none, HF_HUB_OFFLINE="1")
        assert not list(ours.glob("swap/*"))
        yield ours, plain


def results(runs, scenario):
    return [torch.load(folder / f"{scenario}.pt") for folder in runs]


def assert_same_files(runs, folder):
    ours, plain = (load_file(*Path(run, folder).glob("*.safetensors")) for run in runs)
    # A hundredth of one step's movement.
    torch.testing.assert_close(ours, plain, rtol=0, atol=hugging_face_job.LR / 100)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_training_matches(runs, scenario):
    ours, plain = results(runs, scenario)
    assert ours["written"] > 0
    assert len(set(plain["loss"])) >= 4
    for curve in plain.keys() & {"loss", "grad_norm", "eval_loss", "before", "resumed"}:
        assert ours[curve] == pytest.approx(plain[curve], rel=1e-4), curve
    assert_same_files(runs, f"{scenario}/final")


@pytest.mark.parametrize("scenario", ["full", "lora", "dora"])
def test_a_resumed_run_is_the_unbroken_one(runs, scenario):
    ours, _ = results(runs, scenario)
    assert ours["resumed"] == ours["loss"]


def test_the_best_checkpoint_is_kept_and_loaded(runs):
    ours, plain = results(runs, "full")
    assert ours["kept"] == plain["kept"] == ["checkpoint-2", "checkpoint-6", "checkpoint-8"]
    folders = "final", "checkpoint-2"
    final, best = (load_file(runs[0] / "full" / each / "model.safetensors") for each in folders)
    torch.testing.assert_close(final, best, rtol=0, atol=0)


def test_experts_are_saved_in_the_hub_s_layout(runs):
    assert_same_files(runs, "experts/direct")
    folder = runs[0] / "experts/direct"
    assert any("experts.3.w1" in name for name in load_file(folder / "model.safetensors"))
    _, loading = transformers.MixtralForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())


def test_below_stage_3_one_rank_can_save_alone(runs):
    assert_same_files(runs, "stage2/direct")


def test_generation_during_and_after_training(runs):
    ours, plain = results(runs, "experts")
    assert len(ours["tokens"]) == 5
    assert ours["tokens"] == plain["tokens"]


@pytest.mark.parametrize("scenario", ["lora", "dora"])
def test_adapters_are_saved_and_merged(runs, scenario):
    assert_same_files(runs, f"{scenario}/direct")
    assert_same_files(runs, f"{scenario}/merged")


def test_frozen_weights_cost_no_state_and_no_checkpoint_space(runs):
    ours, _ = results(runs, "lora")
    adapter_bytes = (runs[0] / "lora/final/adapter_model.safetensors").stat().st_size
    assert ours["state"] <= 2 * adapter_bytes
    saved = (runs[0] / "lora/checkpoint-2").glob("global_step*/*")
    assert 2 * adapter_bytes < sum(file.stat().st_size for file in saved) < 5 * adapter_bytes


def test_the_reference_model_is_paged(runs):
    assert results(runs, "dpo")[0]["reference_read"] > 0


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


LATE = """
import importlib.metadata, importlib.util, sys
import accelerate, overspill, peft, pytest, torch
from support import *
from transformers import Trainer, TrainingArguments

assert importlib.util.find_spec("deepspeed").origin.endswith("__init__.py")
sys.modules["deepspeed"] = sys
with pytest.raises(overspill.InputError, match="before the script's other imports"):
    overspill.enable()
del sys.modules["deepspeed"]

shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "conv_dim": [8] * 7}
sound = torch.randn(1, 999)
speech = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**shape))
speech.eval().save_pretrained(sys.argv[1] + "3")
heard = speech(sound).last_hidden_state

overspill.enable()
overspill.enable()
import deepspeed
assert importlib.metadata.version("deepspeed") == deepspeed.__version__ != "9.9"
with pytest.raises(ImportError, match="deepspeed.moe is a part of DeepSpeed"):
    import deepspeed.moe.layer
with pytest.raises(ImportError, match="deepspeed.ops.adam.ZenFlowCPUAdam is a part"):
    from deepspeed.ops.adam import ZenFlowCPUAdam
assert importlib.util.find_spec("deepspeed.moe") is None
with pytest.raises(AttributeError, match="deepspeed.init_inference is a part"):
    deepspeed.init_inference

config = config_for(sys.argv[1], gradient_clipping="auto", train_micro_batch_size_per_gpu="auto")
del config["optimizer"]
arguments = TrainingArguments(sys.argv[1] + "2", deepspeed=config, max_steps=1, save_strategy="no")
row = torch.arange(8)
trainer = Trainer(llama(), arguments, train_dataset=[{"input_ids": row, "labels": row}])
trainer.train()
assert trainer.model_wrapped.stats()["applied_steps"] == 1
trainer.model.save_pretrained(sys.argv[1] + "2", True, trainer.model.state_dict())

speech = transformers.AutoModel.from_pretrained(sys.argv[1] + "3")
assert {type(p).__name__ for p in speech.parameters()} == {"PagedTensor"}
assert_same(speech(sound).last_hidden_state, heard)

vision = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1]))
vision = peft.get_peft_model(vision, peft.LoraConfig(target_modules=["convolution"]))
start(vision, config_for(sys.argv[1])).module.save_pretrained(sys.argv[1] + "2")

arguments = TrainingArguments(sys.argv[1] + "2", deepspeed=config, optim="sgd")
with pytest.raises(overspill.UnsupportedError, match="SGD"):
    Trainer(llama(), arguments, train_dataset=[{"input_ids": row, "labels": row}]).train()
"""


def test_enable_after_the_imports_and_beside_another_deepspeed(swap, tmp_path, monkeypatch):
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").write_text("raise SystemExit('the wrong engine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = python("-c", LATE, str(swap), cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stderr
    assert "is training LlamaForCausalLM in place of DeepSpeed" in done.stderr


def test_scripts_and_modules_run_as_python_runs_them(tmp_path):
    (tmp_path / "beside.py").write_text("")
    script = "import beside, deepspeed, sys\nprint(__name__, sys.argv[1:])\nsys.exit(3)"
    (tmp_path / "script.py").write_text(script)
    for target, folder in ([str(tmp_path / "script.py")], None), (["-m", "script"], tmp_path):
        done = python("-m", "overspill", *target, "-m", "--help", "a b", cwd=folder)
        assert (done.returncode, done.stdout) == (3, "__main__ ['-m', '--help', 'a b']\n")
    missing = python("-m", "overspill", "missing.py")
    assert missing.returncode == 2
    assert "no script 'missing.py'" in missing.stderr


def test_nothing_is_patched_without_enable():
    check = "import overspill, importlib.util as u; assert not u.find_spec('deepspeed')"
    assert python("-c", check).returncode == 0
