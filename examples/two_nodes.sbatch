#!/usr/bin/env bash
# Fine-tunes GPT-2 on two nodes of four GPUs. From a checkout that both nodes see, after ./dev setup:
#
#     sbatch --export=ALL,NVME_PATH=/local/scratch examples/two_nodes.sbatch [OPTION...]
#
# NVME_PATH is a folder on each node's own drive. The options go to finetune_gpt2.py. If the nodes
# cannot reach the Hugging Face hub, run ./dev demo once first, and set HF_HUB_OFFLINE=1.

#SBATCH --job-name=overspill-gpt2
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=00:30:00
set -euo pipefail

# Some versions of srun do not inherit --cpus-per-task. Overspill finds the rank, the GPU and the
# other nodes from srun's variables.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    .venv/bin/python examples/finetune_gpt2.py --bf16 \
    --nvme-path "${NVME_PATH:?set it to a folder on a local drive}" "$@"
