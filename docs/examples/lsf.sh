#!/bin/bash
# bsub < docs/examples/lsf.sh
#BSUB -W 4:00
# Two minutes before the run limit, send SIGURG, which processes that do not listen for it ignore.
#BSUB -wa URG
#BSUB -wt 2
# Requeue on this exit status.
#BSUB -Q "75"

exec python docs/examples/grpo.py runs/grpo
