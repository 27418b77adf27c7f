#!/bin/bash
# flux: --nodes=1
# flux: --exclusive
# flux: --time-limit=4h

# flux batch docs/examples/flux.sh COMMAND...
# The trainer asks Flux for the time left, so it needs no signal.
"$@"
status=$?

# Submit a successor, but only near the limit: a cancelled job ends with 75 too.
if [[ $status == 75 ]] && (($(flux job timeleft) < 600)); then
    flux --parent batch "$0" "$@"
fi
exit $status
