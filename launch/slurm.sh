#!/usr/bin/env bash
# Trains on GPUs under Slurm, and goes back in the queue when it is cut short.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=24:00:00 launch/slurm.sh \
#     train --config=base:modern --config.data.source=prepared --workdir=runs/base
#
# Submit it from the environment that has pert_jax. Options given to sbatch replace these.
#SBATCH --job-name=pert-jax
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

interrupted=75
most_restarts=${PERT_JAX_MAX_RESTARTS:-100}

if [[ $# -eq 0 || -z ${SLURM_JOB_ID:-} ]]; then
  echo "Submit this with sbatch, followed by a command: sbatch $0 train --config=..." >&2
  exit 2
fi

# The trainers save on SIGTERM. They get it five minutes before the time limit, or in a short job
# when a quarter of the time is left.
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
if [[ $end =~ ^[0-9]+$ ]]; then
  left=$((end - $(date +%s)))
  (sleep $((left > 1200 ? left - 300 : left * 3 / 4)) && scancel --signal=TERM "$SLURM_JOB_ID") &
fi

# At a preemption this shell gets SIGTERM too, and must outlive the trainers.
trap : TERM
srun --kill-on-bad-exit=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  python -m pert_jax "$@" --config.train.platform=gpu
status=$?

if [[ $status -eq $interrupted ]]; then
  if [[ ${SLURM_RESTART_COUNT:-0} -ge $most_restarts ]]; then
    echo "The job has restarted $most_restarts times. Submit it again to continue." >&2
  else
    # Without Incomplete, Slurm would also bring back a job that was cancelled.
    scontrol requeue Incomplete "$SLURM_JOB_ID"
  fi
fi
exit $status
