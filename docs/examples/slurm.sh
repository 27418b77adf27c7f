#!/bin/bash
# sbatch docs/examples/slurm.sh COMMAND...
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# "B:" warns this shell alone, so that workers live to see the last save.
#SBATCH --signal=B:USR1@120

"$@" &
trainer=$!
trap 'kill -USR1 $trainer' USR1
# SIGTERM is scancel or pre-emption, and Slurm itself decides whether the job comes back.
trap 'ended=1; kill -TERM $trainer' TERM

# A trapped signal cuts `wait` short.
while kill -0 $trainer 2>/dev/null; do wait $trainer; done
wait $trainer
status=$?

# 138 is SIGUSR1 before the trainer listened for it.
if [[ -z $ended && ($status == 75 || $status == 138) ]]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit $status
