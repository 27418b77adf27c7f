#!/bin/bash
# sbatch docs/examples/slurm.sh COMMAND...
# The command may start with srun, with torchrun, or with both. A shell script must end by `exec` of the trainer.
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# "B:" warns this shell alone, so that workers live to see the last save.
#SBATCH --signal=B:USR1@120

# Without these, torchrun dies of SIGUSR1, and kills its workers 30 s after any other signal.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 PET_SHUTDOWN_TIMEOUT=110
# torchrun turns status 75 into 1, so a trainer that wants a requeue also makes this file.
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
export RL_CHECKPOINT_REQUEUE_FILE=$folder/requeue

"$@" &
trainer=$!
trap 'warned=1; kill -USR1 $trainer' USR1
# SIGTERM is scancel or pre-emption. Slurm sends it to the trainer too, and decides whether the job comes back.
# It is not passed on, because srun would answer it by killing its tasks at once.
trap 'ended=1' TERM

# A trapped signal cuts `wait` short.
while kill -0 $trainer 2>/dev/null; do wait $trainer; done
wait $trainer
status=$?

if [[ -z $ended && $status != 0 && (-n $warned || $status == 75 || -e $RL_CHECKPOINT_REQUEUE_FILE) ]]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit $status
