"""Servers and gateways as processes of their own."""

import subprocess
import sys
from contextlib import contextmanager

import psutil


@contextmanager
def serving(*arguments):
    """Runs Python, and yields the URL that ends its first line, and the process. It ends with SIGKILL."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child.stdout.readline().split()[-1], psutil.Process(child.pid)
        finally:
            child.kill()


def gateway_on(upstream, store, *flags):
    return serving(
        "-m", "rl_checkpoint.cli", "serve", f"--upstream={upstream}", "--port=0", f"--store={store}", *flags
    )


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])
