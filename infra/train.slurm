#!/usr/bin/env bash
# Training on two nodes of four GPUs: sbatch infra/train.slurm [FLAGS OF efficare train]
# Submit it from a shared directory, with the environment that has EffiCare active.
#SBATCH --job-name=efficare
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=24G
#SBATCH --time=02:00:00
#SBATCH --requeue
set -euo pipefail

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Some versions of srun do not inherit the job's CPU count, and would bind all ranks of a node to one core.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
  torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-endpoint "${hosts[0]}:29500" --rdzv-id "$SLURM_JOB_ID" \
  -m -- trainer.train --resume "$@"
