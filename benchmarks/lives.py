"""Runs a job again and again in forked processes, and ends each with SIGKILL. A fork saves the imports."""

import json
import os
import select
import signal
import traceback


class Log:
    """Lines that survive a kill, in the order they were written by any thread of any life."""

    def __init__(self, path):
        self.path, self._file = path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def __call__(self, *fields):
        os.write(self._file, f"{json.dumps(fields)}\n".encode())


def read_log(path):
    with open(path) as lines:
        return [json.loads(line) for line in lines]


def live(job, seconds):
    """Runs `job()`, and kills it after `seconds`. Returns whether it had ended by then."""
    watch, held = os.pipe()
    if not (pid := os.fork()):
        try:
            job()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(held)
    try:
        if not select.select([watch], [], [], seconds)[0]:
            os.kill(pid, signal.SIGKILL)
    finally:
        os.close(watch)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL), f"the job failed with status {status}"
    return status == 0
