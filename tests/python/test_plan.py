"""`overspill plan`, real projects' configs, and the manual's reference."""

import json
from pathlib import Path

import overspill
import pytest
from support import mlp, train
from test_cli import assert_refused, run

ROOT = Path(__file__).parents[2]
REAL_CONFIGS = ROOT.parent / "shared" / "configs"

REFUSED = {
    "EleutherAI__gpt-neox__deepspeed_zero2": '"OneBitAdam", which Overspill does not support',
    "EleutherAI__gpt-neox__ds_config": "optimizer.params.max_grad_norm",
    "deepspeedai__DeepSpeedExamples__zf_config": "zenflow is switched on",
    "delock__deepspeed_finetune_demo__z3_muon": '"Muon", which Overspill does not support',
}
# Precision ("the" trainer's), stage, the lowest tiers of weights and state, and the schedule.
ACCEPTED = {
    "HaibaraAiChan__cifar10_deepspeed_moe_offloading__ds_config_offload": "fp16 2 device host LR",
    "JunKIM2603a__sft-ood-early-stop__deepspeed_zero3_nvme": "the 3 disk disk -",
    "Markfryazino__EfficientDL-DeepSpeedPhD__zero2-offload-model": "the 2 device device LR",
    "au6000__install_vllm__ds_zero3_nvme": "bf16 2 device host -",
    "axolotl-ai-cloud__axolotl__zero3_bf16_cpuoffload_all": "bf16 3 host host -",
    "deepspeedai__DeepSpeedExamples__ds_offload_nvme_gds": "fp32 3 disk device -",
    "deepspeedai__DeepSpeedExamples__ds_zero_stage_infinity_config": "fp16 3 disk disk -",
    "deepspeedai__DeepSpeedExamples__zero3_nvme_offload_annotated": "fp32 3 disk device -",
    "deepspeedai__DeepSpeed__ds_config_func_bs8_zero2_offload": "fp16 2 device host -",
    "deepspeedai__DeepSpeed__hybrid_engine_config": "fp16 0 device device -",
    "deepspeedai__Megatron-DeepSpeed__ds_config": "bf16 3 device device -",
    "duyubo__GPU-Training-Profiling-for-DeepSpeed__ds_config_zero3": "the 3 device device LR",
    "dwanev__gpt-neo-fine-tuning-example2__ds_config": "fp16 3 host host LR",
    "dwanev__gpt-neo-fine-tuning-example2__ds_config_zero3": "the 3 host host LR",
    "hiyouga__LLaMA-Factory__ds_z3_offload_config": "the 3 host host -",
    "huggingface__accelerate__zero_stage2_offload_config": "fp16 2 device host DecayLR",
    "huggingface__transformers__ds_config_zero3": "the 3 host host LR",
    "mallorbc__Finetune_LLMs__ds_config_stage1": "the 1 device host LR",
}


def plan(path):
    done = run("plan", path, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def real_configs():
    if not REAL_CONFIGS.is_dir():
        pytest.skip(f"{REAL_CONFIGS} is absent")
    return {path.stem: path for path in REAL_CONFIGS.glob("*.json")}


def test_real_configs_have_their_verdicts(real_configs):
    assert real_configs.keys() == REFUSED.keys() | ACCEPTED.keys()
    for name, cause in REFUSED.items():
        assert_refused(run("plan", real_configs[name]), cause)
    for name, expected in ACCEPTED.items():
        meaning = plan(real_configs[name])
        place = meaning["placement"]
        words = meaning["training"]["precision"], place["stage"], place["weights"], place["state"]
        schedule = meaning["keys"].get("scheduler.type", "-").removeprefix("Warmup")
        assert " ".join(str(each).split()[0] for each in (*words, schedule)) == expected, name


def test_real_configs_train_once_they_are_filled_in(real_configs, swap, monkeypatch):
    monkeypatch.chdir(swap.parent)  # for their reports
    by_key = {"betas": [0.9, 0.99], "enabled": False, "train_batch_size": None}
    for name in ACCEPTED:
        config = {"optimizer": {"type": "Adam"}}
        # Only the keys that are honoured, with this machine's folder and number of ranks.
        for path, value in plan(real_configs[name])["keys"].items():
            *sections, key = path.split(".")
            section = config
            for each in sections:
                section = section.setdefault(each, {})
            section[key] = by_key.get(key, 1) if value == "auto" else value
            if key == "nvme_path":
                section[key] = swap
            elif key in ("output_path", "output_file"):
                section[key] = key
        config["train_batch_size"] = None
        engine = overspill.initialize(model=mlp(8), config=config)[0]
        train(engine, engine.gradient_accumulation_steps())
        assert engine.global_steps == 1, name


def test_a_plan_needs_neither_the_folders_nor_the_ranks(tmp_path):
    absent = tmp_path / 'absent "é"'
    config = {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": "auto",
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": True,
            "offload_param": {"device": "nvme", "nvme_path": str(absent)},
        },
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    meaning = plan(tmp_path / "ds.json")
    assert meaning["placement"]["weights"] == f"disk (nvme), in {absent}"
    assert meaning["other_keys"] == {"unfilled": "gradient_clipping", "needless": "overlap_comm"}
    assert "needs exactly 8 ranks" in run("plan", tmp_path / "ds.json").stdout
    assert not absent.exists()


def test_bad_input_exits_with_2(tmp_path):
    assert_refused(run("plan"), "give the path of one config")
    assert_refused(run("plan", tmp_path / "ds.json"), "No such file")
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"satge": 3}}')
    assert_refused(run("plan", tmp_path / "ds.json"), "did you mean zero_optimization.stage?")


def test_the_manual_ends_with_the_table_of_keys():
    reference = (ROOT / "docs" / "configuration.md").read_text().partition("### Honoured")
    assert "".join(reference[1:]) == run("plan", "--keys").stdout, "paste `overspill plan --keys`"
