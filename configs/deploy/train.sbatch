#!/bin/bash
# Trains on Slurm, and goes on from its checkpoint after a lost node, a preemption or the time limit:
#
#   sbatch --nodes 4 --time 8:00:00 train.sbatch job.yaml --output runs/mine
#
# `lockstep` must be on the nodes' PATH. Add --partition, --account and --gpus-per-node as your site needs.
#
# When a node fails, Slurm sends SIGTERM to the others, which save, and requeues the job. With a
# range such as --nodes 3-4, it can start again on the nodes that are left. Do not add --no-kill:
# Slurm then never requeues a job that has lost its first node, on which this script runs.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, the job saves and stops.
#SBATCH --signal=USR1@120
set -u

# The tasks inherit it from here.
if [[ -z ${LOCKSTEP_TOKEN:-}${LOCKSTEP_TOKEN_FILE:-} ]]; then
  LOCKSTEP_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export LOCKSTEP_TOKEN
fi

# Each task prints how it ended. srun gives only the highest status, so one task that was killed
# would hide that the others finished, and one that stopped would hide that another failed.
# shellcheck disable=SC2016
task='trap "signalled=yes" TERM USR1
lockstep train "$@" --resume
status=$?
echo "Task $SLURM_PROCID ended with status $status${signalled:+, after a signal}."
exit $status'

# Whether the tasks have reported a step since this script began. A log that is no file cannot tell.
log_start=$(stat --dereference --format %s /dev/stderr)
has_trained() {
  [[ ! -f /dev/stderr ]] || tail --bytes "+$((log_start + 1))" /dev/stderr | grep -qE 'step [0-9]+/'
}

for _ in 1 2 3; do
  # With the first two flags, the other tasks go on when one dies.
  output=$(srun --kill-on-bad-exit=0 --wait=0 --export=ALL bash -c "$task" task "$@")
  echo "$output"
  # Slurm may have requeued the job, and left this script running on a node that it took for lost.
  restarts=$(squeue --noheader --jobs "$SLURM_JOB_ID" --Format RestartCnt | head -n 1)
  if ((restarts > ${SLURM_RESTART_COUNT:-0})); then exit 75; fi
  case $output in
    *'ended with status 2'[.,]*) exit 2 ;;
    *'ended with status 1'[.,]*) exit 1 ;;
    *'ended with status 0'[.,]*) exit 0 ;;
    *'ended with status 75, after a signal'*)
      # The time limit is near. A preemption or scancel ends this script before it gets here.
      if ! has_trained; then
        echo "The time ran out before a step was made, and would again. Raise --time." >&2
        exit 1
      fi
      scontrol requeue "$SLURM_JOB_ID"
      exit 75
      ;;
  esac
  # The tasks were killed, or too few ranks were left. That may pass, so they start again here.
done
echo "The tasks broke off three times, so the job has failed." >&2
exit 1
