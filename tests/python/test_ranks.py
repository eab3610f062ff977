"""Real processes under each launcher. tests/ranks has the cases that need no PyTorch."""

import pytest
import ranks_job
from ranks_support import (
    CPU_ONLY,
    check_parity,
    check_placement_changes_nothing,
    check_same_bits,
    results_of,
    run_as_srun_would,
)

every_size = pytest.mark.parametrize("ranks", [2, 3, 4])
every_launcher = pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])


@every_size
@every_launcher
def test_ranks_match_pytorch_on_the_joined_batch(launcher, ranks):
    check_parity(results_of(launcher, ranks))


@every_size
def test_mpi_and_sockets_give_the_same_bits(ranks):
    over_mpi, over_sockets = results_of("mpirun", ranks), results_of("torchrun", ranks)
    assert over_mpi[0]["launch"]["uses_mpi"]
    assert not over_sockets[0]["launch"]["uses_mpi"]
    check_same_bits(over_mpi, over_sockets)


@every_size
@every_launcher
def test_a_large_tensor_comes_back_whole(launcher, ranks):
    assert all(result["large tensor"] for result in results_of(launcher, ranks))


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


def test_disagreement_failure_and_death_are_named(swap):
    _, (first, second) = run_as_srun_would("faults", swap.parent, **CPU_ONLY)
    for output in (first, second):
        assert "config: RankError: the ranks disagree on the config" in output
        assert "stage = 3, but rank 1 has zero_optimization.stage = 2" in output
        assert "model: RankError: the ranks disagree on their tensors" in output
        assert "but rank 1 has weight (fp32, 5 x 3" in output
        assert "budget: BudgetError: rank 0 failed: overspill.host_memory is 64KiB" in output
        assert "buffers: RankError: the ranks disagree on their buffers" in output
    assert "stall: RankError" in second
    assert "has not answered within overspill.timeout_s: timed out" in first
    assert "state: RankError: rank 0 failed" in second
    assert "path: RankError: rank 1 failed:" in first
    assert "path: StorageError" in second
    assert "death: RankError: another rank has ended" in first


def test_a_failed_write_ends_a_job_that_waits_at_its_own_barrier(swap):
    statuses, (_, second) = run_as_srun_would("late_failure", swap.parent, **CPU_ONLY)
    assert statuses == [1, 1]
    assert "StorageError" in second
    assert "File too large" in second
