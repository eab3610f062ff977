"""Ranks on real GPUs. With REHEARSE_ON_CPU=1 these run without any, and so without NCCL."""

import os

import pytest
import ranks_job
import torch
from ranks_support import (
    check_parity,
    check_placement_changes_nothing,
    check_same_bits,
    launcher_command,
    run_as_srun_would,
    run_parity,
)

GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"


def needs_gpus(count):
    rehearsal = not GPUS and os.environ.get("REHEARSE_ON_CPU")
    return pytest.mark.skipif(GPUS < count and not rehearsal, reason=f"fewer than {count} GPUs")


def results_over(transport, ranks, *backend, **variables):
    command = launcher_command("torchrun", ranks)
    results = run_parity(lambda job: [[*command, *job, *backend]], ranks, **variables)
    for case in ranks_job.cases_for(ranks):
        assert results[0][case]["stats"]["transport"] == (transport if GPUS else "host")
    return results


def results_on_one_gpu(ranks):
    """NCCL refuses ranks that share a GPU, so their tensors pass through host memory."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return results_over("host", ranks, "gloo", CUDA_VISIBLE_DEVICES=first)


@needs_gpus(2)
def test_training_over_nccl():
    """Four ranks also form two groups, with a secondary copy and quantised transfers."""
    ranks = 4 if GPUS >= 4 else 2
    results = results_over("nccl", ranks)
    check_parity(results, DEVICE)
    check_placement_changes_nothing(results)
    check_same_bits(results, results_on_one_gpu(ranks))


@needs_gpus(2)
def test_a_dead_nccl_peer_is_an_error(tmp_path):
    _, (first, _) = run_as_srun_would("death_in_transfer", tmp_path)
    assert "death: RankError" in first


@needs_gpus(1)
def test_ranks_may_share_a_gpu():
    check_parity(results_on_one_gpu(2), DEVICE)
