"""Jobs across two network namespaces, under torchrun, mpirun and a real Slurm.

Not part of ./dev test. As root, with Debian's slurmctld, slurmd, slurm-client and munge:

    .venv/bin/pytest tests/cluster

The daemons run inside the namespaces, on a config and a key of their own, and end with them.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ranks_job
from namespaces import cluster_of, run_together
from ranks_support import CPU_ONLY, MPIRUN, check_parity, check_same_bits, run_parity

CHECKOUT = Path(__file__).resolve().parents[2]
RANKS = 4


@pytest.fixture(scope="module")
def cluster():
    with cluster_of(2) as made:
        yield made


def bytes_sent_by(cluster, host):
    command = [cluster.enter, host, "cat", "/sys/class/net/eth0/statistics/tx_bytes"]
    return int(subprocess.check_output(command))


def run_across(cluster, commands_for, **variables):
    before = bytes_sent_by(cluster, "node1")
    results = run_parity(commands_for, RANKS, **CPU_ONLY, **variables)
    assert [result["launch"]["local_rank"] for result in results] == [0, 1, 0, 1]
    stats = [result[case]["stats"] for result in results[2:] for case in ranks_job.cases_for(RANKS)]
    assert all(each["sent_off_node_bytes"] and each["sent_in_node_bytes"] for each in stats)
    counted = sum(each["sent_off_node_bytes"] for each in stats)
    assert bytes_sent_by(cluster, "node1") - before > counted
    return results


@pytest.fixture(scope="module")
def under_torchrun(cluster):
    return run_across(cluster, lambda job: cluster.torchrun(2, job))


def test_torchrun(under_torchrun):
    check_parity(under_torchrun)


def test_mpirun(cluster, under_torchrun):
    login = cluster.script("login", f'host=$1; shift; exec {cluster.enter} "$host" sh -c "$*"')
    options = f"--host node0:2,node1:2 -n {RANKS} --bind-to none --mca plm_rsh_agent {login}"
    command = [cluster.enter, "node0", *MPIRUN, *options.split(), sys.executable]
    results = run_across(cluster, lambda job: [command + job])
    assert results[0]["launch"]["uses_mpi"]
    check_same_bits(results, under_torchrun)


SLURM_CONFIG = """
ClusterName=overspill
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
# The nodes claim what the example asks for. GPUs without device files are only counted.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node[0-1] CPUs=32 RealMemory=70000 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm(cluster):
    """The start of a command that sees this Slurm."""
    folder = cluster.folder
    (folder / "slurm.conf").write_text(SLURM_CONFIG.format(folder=folder))
    devices = [folder / f"gpu{number}" for number in range(4)]
    for device in devices:
        device.symlink_to(os.devnull)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    # Named, since the namespaces have no cgroups for slurmd to detect. Nothing here uses them.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")

    def on(host):
        return [cluster.enter, host, "env", f"SLURM_CONF={folder}/slurm.conf"]

    files = [f"--{kind}={folder}/munge.{kind}" for kind in ("socket", "key-file", "pid-file")]
    files += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("log", "seed")]
    folder.chmod(0o755)  # munged wants a socket that all can reach
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key-file"], check=True)
    subprocess.run([*on("node0"), "munged", *files], check=True)
    subprocess.run([*on("node0"), "slurmctld"], check=True)
    for host in cluster.hosts:
        subprocess.run([*on(host), "slurmd", "-N", host], check=True)
    for _ in range(60):
        states = subprocess.check_output([*on("node0"), "sinfo", "-hNo", "%t"], text=True)
        if states.split() == ["idle", "idle"]:
            return on("node0")
        time.sleep(1)
    pytest.fail("".join(log.read_text() for log in folder.glob("*.log")))


def test_srun(cluster, slurm, under_torchrun):
    command = [*slurm, "srun", "--nodes=2", "--ntasks-per-node=2", "-K", sys.executable]
    check_same_bits(run_across(cluster, lambda job: [command + job]), under_torchrun)


def test_the_batch_script(cluster, slurm):
    """On the CPU, and with one rank a node to save memory. GPT-2 must have been downloaded."""
    output = cluster.folder / "output"
    options = ["--wait", "--ntasks-per-node=1", f"--chdir={CHECKOUT}", f"--output={output}"]
    command = [*slurm, "sbatch", *options, CHECKOUT / "examples/two_nodes.sbatch", "--steps", "3"]
    try:
        run_together([command], 900, HF_HUB_OFFLINE="1", NVME_PATH=f"{cluster.folder}/swap")
    finally:
        print(output.read_text())
    before, after = map(float, re.findall(r"held-out loss (\S+)", output.read_text()))
    assert after < before
