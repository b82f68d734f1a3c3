#!/bin/bash
# Trains on Slurm, and goes on from its checkpoint after a preemption or the time limit:
#
#   sbatch --nodes 4 --time 8:00:00 train.sbatch job.yaml --output runs/mine
#
# `lockstep` must be on the nodes' PATH. Add --partition, --account and --gpus-per-node as your site needs.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
# Two minutes before the time limit, the job saves and stops.
#SBATCH --signal=USR1@120
set -u

# The tasks inherit it from here.
if [[ -z ${LOCKSTEP_TOKEN:-}${LOCKSTEP_TOKEN_FILE:-} ]]; then
  LOCKSTEP_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export LOCKSTEP_TOKEN
fi

# With these flags, the other nodes go on when one is lost.
srun --kill-on-bad-exit=0 --wait=0 lockstep train "$@" --resume
status=$?

# 75: it has saved and stopped early. Slurm itself requeues a job that it preempts, and ends this
# script first; so does scancel.
if ((status == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
