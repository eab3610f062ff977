"""Real processes under each launcher. tests/ranks has the cases that need no PyTorch."""

import os
import socket
import subprocess
import sys

import pytest
import ranks_job
from ranks_support import (
    CPU_ONLY,
    LIMIT_S,
    check_parity,
    check_placement_changes_nothing,
    check_same_bits,
    results_of,
)

every_size = pytest.mark.parametrize("ranks", [2, 3, 4])
every_launcher = pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])


@every_size
@every_launcher
def test_ranks_match_pytorch_on_the_joined_batch(launcher, ranks):
    check_parity(results_of(launcher, ranks))


@every_size
def test_mpi_and_gloo_give_the_same_bits(ranks):
    over_mpi, over_gloo = results_of("mpirun", ranks), results_of("torchrun", ranks)
    assert over_mpi[0]["launch"]["uses_mpi"]
    assert not over_gloo[0]["launch"]["uses_mpi"]
    check_same_bits(over_mpi, over_gloo)


@every_size
def test_stage_and_placement_change_no_bit(ranks):
    check_placement_changes_nothing(results_of("torchrun", ranks))


@every_size
def test_every_rank_pages_to_disk_from_stage_1(ranks):
    for result in results_of("torchrun", ranks):
        for case in ranks_job.cases_for(ranks):
            stats, paged = result[case]["stats"], case.offload == "nvme" and case.stage > 0
            assert (stats["disk"]["state_bytes"] > stats["host"]["state_bytes"]) == paged, case
            assert (stats["disk_read_bytes"] > stats["disk"]["state_bytes"]) == paged, case


@every_launcher
def test_ranks_find_their_places_and_share_out_the_data(launcher):
    launches = [result["launch"] for result in results_of(launcher, 3)]
    assert [launch["local_rank"] for launch in launches] == [0, 1, 2]
    assert sorted(sample for launch in launches for sample in launch["samples"]) == [*range(24)]


def run_as_srun_would(task, folder):
    """With no launcher to end the survivors. Returns each rank's exit status and output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": str(probe.getsockname()[1])}
    processes = [
        subprocess.Popen(
            [sys.executable, ranks_job.__file__, task, folder],
            env=os.environ | CPU_ONLY | place | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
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


def test_disagreement_failure_and_death_are_named(swap):
    _, (first, second) = run_as_srun_would("faults", swap.parent)
    for output in (first, second):
        assert "config: RankError: the ranks disagree on the config" in output
        assert "stage = 3, but rank 1 has zero_optimization.stage = 2" in output
        assert "model: RankError: the ranks disagree on their tensors" in output
        assert "but rank 1 has weight (fp32, 5 x 3" in output
    assert "path: RankError: rank 1 failed:" in first
    assert "path: StorageError" in second
    assert "death: RankError: another rank has ended" in first


def test_a_failed_write_ends_a_job_that_waits_at_its_own_barrier(swap):
    statuses, (_, second) = run_as_srun_would("late_failure", swap.parent)
    assert statuses == [1, 1]
    assert "StorageError" in second
    assert "File too large" in second
